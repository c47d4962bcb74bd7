"""A run's tokenizer: the model's own, with the chat template and the new tokens that the config names."""

import sys
from pathlib import Path
from typing import Any

from minirl import console, files, text
from minirl.chat.format import ChatFormat
from minirl.chat.template import add_tokens
from minirl.config import Job
from minirl.data import splits
from minirl.data.prepare import Preparer
from minirl.data.splits import Splits
from minirl.errors import InputError, first_line
from minirl.models import load
from minirl.models.source import ModelSource, context_length
from minirl.models.vocabulary import TokenUse
from minirl.pins import Pins
from minirl.runs.former_models import source_class
from minirl.runs.former_rows import Format1Preparer, Format2Preparer


class Tokenizing:
    """`max_length` is `data.max_length`, or the model's context if that is shorter."""

    def __init__(self, job: Job, source: ModelSource) -> None:
        """The `job` has been through `with_lengths`."""
        self._job = job
        self._config = config = job.config
        self.max_length = int(config.data.max_length)
        context = context_length(source.config())
        if context is not None and context < self.max_length:
            console.note(
                f"data.max_length is {self.max_length}, and {source.name} takes {context} tokens: using {context}"
            )
            self.max_length = context
        self.context_length = context or sys.maxsize
        self._source, self.tokenizer = source, source.tokenizer()
        self._first_template = config.data.chat_template is not None and not self.tokenizer.chat_template
        if config.data.chat_template is not None:
            self.tokenizer.chat_template = _chat_template(config.data.chat_template, source.pins)
        self._added = add_tokens(self.tokenizer, config.model.add_tokens)
        self.chat = ChatFormat(self.tokenizer, config.data.special_tokens)

    def load_data(self, **options: Any) -> Splits:
        """Return the run's rows. The `options` are those of `load_splits`."""
        job, config = self._job, self._config
        pins = self._source.pins
        preparer = Preparer
        if pins.format_1:
            preparer = Format1Preparer
        elif pins.format_2:
            preparer = Format2Preparer
        return splits.load_splits(
            config.data,
            job.rows,
            self.chat,
            max_length=self.max_length,
            reserve=config.rollout.max_new_tokens,
            seed=config.seed,
            columns=job.uses.columns,
            pins=pins,
            split_by=splits.split_key(config.rollout),
            preparer=preparer,
            **options,
        )

    def use(self, data: Splits) -> TokenUse:
        """What the data asks of the model's embeddings."""
        tokenizer, renderer = self.tokenizer, self.chat
        if data.chat:
            self._warn_of_missing_tokens(calls=any(part.counts.calls for part in data.parts))
        if unused := sorted({*self._added} & renderer.added - data.added_tokens() - {*renderer.end_ids}):
            listed = ", ".join(repr(tokenizer.decode([id])) for id in unused[:8]) + ", ..." * (len(unused) > 8)
            console.warn(f"model.add_tokens: no training row has {listed}")
        ends = renderer.end_ids if data.marked_up else [renderer.eos]
        markup = {*data.added_tokens(), *ends} if data.marked_up else set()
        new = set(self._added)
        if self._first_template:  # a model that never had a template has seen only the tokens around a document
            new |= (markup & {*renderer.controls}) - {renderer.eos, renderer.bos}
        largest = max([*new, *ends, *(part.counts.largest for part in data.parts if not part.held_out)])
        # Held-out rows may change between resumes, so the model's shape does not follow them.
        if largest < load.embeddings(self._source) <= (held_out := max(p.counts.largest for p in data.parts)):
            raise InputError(
                f"the held-out rows have the token {tokenizer.convert_ids_to_tokens(held_out)}, for which "
                f"{self._source.name} has no embedding. List it in model.add_tokens"
            )
        return TokenUse(largest, len(tokenizer), frozenset(new), frozenset(markup))

    def _warn_of_missing_tokens(self, *, calls: bool) -> None:
        """A model's own template may mark its turns with plain text, as the model has learned them."""
        if missing := self.chat.missing_tokens(whole_template=bool(self._config.data.chat_template), calls=calls):
            listed = ", ".join(f'"{each}"' for each in missing)
            console.warn(
                f"the chat template uses {', '.join(missing)}, which the model's vocabulary lacks and reads as plain "
                f"text, so no turn can end in one. To make tokens of them, set model.add_tokens: [{listed}]"
            )


def _chat_template(name: str, pins: Pins) -> Any:
    if "{{" in name or "{%" in name:
        raise InputError("data.chat_template takes a file or a model's name. Save the template as a .jinja file")
    path = Path(files.locate(name))
    if path.is_file():
        try:
            return text.read_text(path)
        except (OSError, UnicodeError) as error:
            raise InputError(f"data.chat_template: cannot read {name}: {first_line(error)}") from error
    if path.suffix in (".jinja", ".jinja2", ".j2", ".txt"):
        raise InputError(f"data.chat_template: there is no file {name}")
    source = source_class(pins)(files.locate(name), "data.chat_template", pins=pins)
    if not (template := source.tokenizer().chat_template):
        raise InputError(f"data.chat_template: {name} has no chat template")
    return template
