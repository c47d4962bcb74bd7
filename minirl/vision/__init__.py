"""Reading and tokenising images, and keeping their encodings. A run on text imports none of this."""
