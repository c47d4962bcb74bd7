"""From the user's files to batches of tokens.

A row goes through the modules in this order:

    sources    finds the files, or the hub data set, that a path stands for
    readers    parses a file into a `Record` for each row, with the columns as they were written
    layouts    reads a record's columns as a `Row`, a prompt and its replies, with `dialects`
    prepare    tokenises a row into `Example`s that fit the length limit
    cache      stores the examples on disk, and reads them back as `Rows`
    splits     holds rows out, weights the sources, and is the entry point: `load_splits`
    batch      groups examples into a `Batch`, and cuts that into micro-batches
"""
