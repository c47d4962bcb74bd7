"""Models that read text and write none: critics, reward models and encoders."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from minirl.chat.messages import as_text
from minirl.data.batch import Batch, Example
from minirl.errors import InputError
from minirl.images import pictures_of
from minirl.models import lora, selfcheck
from minirl.models.attention import use_attention
from minirl.models.network import Autocast, Network
from minirl.models.packing import Layout, pad
from minirl.models.saving import Extras
from minirl.models.source import HEAD, context_length

_TEXTS_AT_ONCE = 32  # for an encoder


class ScalarHead:
    """A linear map from a hidden state to one number, always computed in float32."""

    def __init__(self, linear: nn.Linear) -> None:
        self.linear = linear

    @classmethod
    def zero(cls, size: int, device: torch.device) -> "ScalarHead":
        """Return a head that gives 0, so that a new critic adds no noise to early advantages."""
        linear = nn.Linear(size, 1, device=device, dtype=torch.float32)
        for parameter in linear.parameters():
            nn.init.zeros_(parameter)
        return cls(linear)

    def __call__(self, hidden: Tensor) -> Tensor:
        """Return [n] from [n, H]. It is no matrix product, which autocast would round to bf16."""
        out = (hidden.float() * self.linear.weight.float()).sum(-1)
        if self.linear.bias is None:
            return out
        return out + self.linear.bias.float()

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return {f"score.{name}": weight for name, weight in self.linear.named_parameters()}

    def save(self, folder: Path | None) -> None:
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            save_file(self.linear.state_dict(), folder / HEAD)

    def load(self, folder: Path) -> None:
        self.linear.load_state_dict(load_file(folder / HEAD))


class Scorer(Network):
    """A causal backbone with a head that gives one number: a critic, or a reward model.

    The head is the model's own `score` layer if it is a sequence classifier, and else a new one.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        name: str,
        autocast: Autocast,
        *,
        layout: type[Layout] | None = None,
        ending: Sequence[int] = (),
        extras: Extras | None = None,
    ) -> None:
        """For chat, `ending` is the token that ends a turn, and what the template puts after it."""
        super().__init__(model, tokenizer, name, autocast, layout=layout, extras=extras)
        self.ending = ending
        self._head_is_in_model = isinstance(getattr(model, "score", None), nn.Linear)
        if self._head_is_in_model:
            self.head = ScalarHead(model.score)
        else:
            self.head = ScalarHead.zero(self.width(), model.device)

    def values(self, batch: Batch) -> Tensor:
        """Return [N, T]: the value of the state from which each token was drawn."""
        layout = self.arrange(batch)
        return layout.scatter(self.head(self.read_hidden(layout)))

    def scores(self, batch: Batch) -> Tensor:
        """Return [N]: each completion's score, read at its last token."""
        if len(self.ending) > 1:
            batch = Batch([self._with_ending(example) for example in batch.examples], batch.device)
        layout = self.arrange(batch, ends=True)
        return self.head(self.read_hidden(layout))

    def _with_ending(self, example: Example) -> Example:
        """Return the example with the template's tokens after each turn, as users will render it.

        Plain text stays as it is, and so does a completion that was cut short or leaves no room.
        """
        if isinstance(example.source, str) and example.source:
            return example
        terminator, *after = self.ending
        context = context_length(self.model.config) or math.inf
        room = context - len(example.prompt) - len(after)
        completions = []
        for completion in example.completions:
            if completion[-1] == terminator and len(completion) <= room:
                completion = [*completion, *after]
            completions.append(completion)
        return replace(example, completions=completions, trained=None)

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return super().named_parameters() | self.head.named_parameters()

    def save(self, folder: Path | None) -> None:
        super().save(folder)
        saved_with_model = self._head_is_in_model and not lora.has_adapters(self.model)
        if not saved_with_model:
            self.head.save(folder)

    def _read_saved(self, folder: Path) -> dict[str, Tensor]:
        state = super()._read_saved(folder)
        if (folder / HEAD).exists():
            for name, tensor in load_file(folder / HEAD).items():
                state[f"score.{name}"] = tensor
        return state


class Classifier:
    """A frozen sequence classifier of any kind, as a reward model.

    A decoder with one output is run as a `Scorer`, which is `packed`, if that gives the model's own
    scores. Every other classifier runs its own forward pass on padded rows.
    """

    def __init__(self, model: Any, tokenizer: Any, name: str, autocast: Autocast) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.name = name
        self.autocast = autocast
        self.pad_id: int | None = model.config.get_text_config().pad_token_id
        self.packed: Scorer | None = None
        if hasattr(model, "score") and model.config.num_labels == 1:
            self.packed = self._prove_scorer()

    @property
    def padded(self) -> bool:
        """Whether a batch costs as much as if all its rows were as long as the longest."""
        return self.packed is None or self.packed.layout.padded

    def example(self, ids: list[int]) -> Example:
        """Return the row that scores the tokens `ids`.

        Pad tokens at the end are dropped, since the model's own forward pass reads before them.
        """
        while len(ids) > 1 and ids[-1] == self.pad_id:
            ids = ids[:-1]
        return Example(ids[:-1], [ids[-1:]])

    def scores(self, batch: Batch, column: int = 0) -> Tensor:
        """Return [N]: each row's score or, with several classes, the log-odds of class `column`.

        Each example of the batch has one completion.
        """
        if self.packed:
            return self.packed.scores(batch)
        return self._own_scores(batch, self.autocast, column)

    def _own_scores(self, batch: Batch, autocast: Autocast, column: int = 0) -> Tensor:
        rows = [example.prompt + example.completions[0] for example in batch.examples]
        # Without a pad token, transformers takes only one row at a time.
        groups = [[row] for row in rows] if self.pad_id is None else [rows]
        outputs = []
        with autocast():
            for group in groups:
                inputs = pad(group, batch.device, fill=self.pad_id or 0)
                outputs.append(self.model(**inputs).logits)
        logits = torch.cat(outputs).float()
        if logits.shape[1] == 1:
            return logits[:, 0]
        others = logits.index_fill(1, logits.new_tensor([column], dtype=torch.long), -torch.inf)
        return logits[:, column] - others.logsumexp(1)

    @torch.no_grad()
    def _prove_scorer(self) -> Scorer | None:
        """Return the model as a `Scorer` if that gives its own scores, and else None."""
        model = self.model
        stock_attention = model.config._attn_implementation
        examples = []
        for example in selfcheck.probe(model).examples:
            for completion in example.completions:
                examples.append(self.example(example.prompt + completion))
        batch = Batch(examples, model.device)

        def own_scores(autocast: Autocast) -> Tensor:
            rows = [batch.rows([row]) for row in range(len(batch))]
            return torch.cat([self._own_scores(row, autocast) for row in rows])

        def exact_scores() -> Tensor:
            with contextlib.ExitStack() as stack:
                stack.callback(use_attention, model, model.config._attn_implementation)
                use_attention(model, stock_attention)
                stack.enter_context(selfcheck.in_float32(model))
                return own_scores(contextlib.nullcontext)

        own = own_scores(self.autocast)
        scorer = None

        def check() -> None:
            nonlocal scorer
            scorer = Scorer(model, self.tokenizer, self.name, self.autocast)
            failure = "has a head of its own kind"
            with self.autocast():
                ours = scorer.scores(batch)
                selfcheck.expect_close(ours, own, model, failure, exact=exact_scores)

        reason = selfcheck.failure_of(check)
        if reason is None:
            return scorer
        use_attention(model, stock_attention)
        selfcheck.report_fallback(self.name, reason, "its own forward pass")
        return None


class Embedder:
    """An encoder that embeds a prompt as the mean of its last hidden states, at unit length."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.tokenizer.truncation_side = "left"  # a prompt's end says most about what is asked
        self.max_length = min(context_length(model.config) or 512, tokenizer.model_max_length)

    @torch.no_grad()
    def __call__(self, examples: list[Example]) -> Tensor:
        """Return [len(examples), H]: the embedding of each example's prompt."""
        if any(pictures_of(example.source) for example in examples):
            raise InputError("an embedding model reads text alone, so it would not tell the rows' images apart")
        texts = [as_text(example.source) for example in examples]
        sums = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[start : start + _TEXTS_AT_ONCE]
            rows = self.tokenizer(some, truncation=True, max_length=self.max_length)["input_ids"]
            inputs = pad([row or [0] for row in rows], self.model.device)
            hidden = self.model(**inputs)[0]
            sums.append((hidden * inputs["attention_mask"][..., None]).sum(1))
        return nn.functional.normalize(torch.cat(sums), dim=-1)
