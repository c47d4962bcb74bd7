"""The config sections that all recipes share, with `Config` at the end, which holds them all.

A recipe's own section is declared in its file. Each key's text is its line in the config reference,
and `schema.setting` explains the other arguments. Users write these names and runs save them, so a
key is never renamed or moved.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from minirl.config.schema import REQUIRED, setting
from minirl.errors import InputError

# What a recipe asks of the data:
#   prompts      a prompt alone
#   completions  a prompt and one completion to imitate
#   pairs        a prompt, the chosen completion and the rejected one
#   labelled     a prompt, one completion, and whether it is desirable
RowKind = Literal["prompts", "completions", "pairs", "labelled"]

Auto = Literal["auto"]
Overlong = Literal["auto", "truncate", "drop", "error", "split"]
SpecialTokens = Literal["auto", "text", "tokens"]

LORA_ALPHA = 32  # the same at every rank, so that the best learning rate is too
MAX_AUTO_LENGTH = 32_768  # the most tokens that `data.max_length=auto` allows
AGENT_TIMEOUT = 600.0  # seconds, unless `rollout.timeout` is set
OWN_SET = "eval"  # the name under which the held-out rows of `data` are reported


# The model


@dataclass(frozen=True)
class LoraSettings:
    """`model.lora`: low-rank adapters, which train in the place of the model's own weights."""

    rank: int = setting(0, "Rank of the adapters. 0 trains every weight.", least=0)
    alpha: float | Auto | None = setting(
        "auto",
        f"Adapters are scaled by alpha / rank. `auto` is {LORA_ALPHA}, and `null` is twice the rank.",
        above=0,
    )
    targets: list[str] = setting(
        [], "Names of the layers to adapt. Default: the experts, and all linear layers but the head and routers."
    )

    @property
    def fixes_alpha(self) -> bool:
        """Whether `alpha` is a number. If not, an adapter that is continued keeps its own."""
        return self.alpha not in ("auto", None)

    def new_alpha(self) -> float:
        """Return the alpha of new adapters."""
        if self.alpha is None:
            return 2 * self.rank
        return LORA_ALPHA if self.alpha == "auto" else self.alpha


@dataclass(frozen=True)
class ModelSettings:
    """`model`: the model to start from, and how it is held in memory."""

    name: str = setting(REQUIRED, "Hub name, folder, or an earlier run's `policy/`.", path=True)
    revision: str | None = setting(
        None,
        "A branch, tag or commit on the hub. The commit is recorded, and a resume uses it.",
        maths=False,
    )
    add_tokens: list[str] = setting([], "Tokens to add to the vocabulary. They train under LoRA too.", text=True)
    precision: Literal["auto", "fp32", "bf16-mixed", "bf16", "fp16-mixed"] = setting(
        "auto",
        "`auto` is `bf16-mixed` on CUDA, `fp16-mixed` on a card without bf16, and `fp32` elsewhere.",
    )
    frozen_precision: Literal["auto", "bf16"] = setting(
        "auto",
        "For LoRA's base, reward models and the online reference. `auto` follows `precision`.",
    )
    quantize: Literal["none", "nf4"] = setting("none", "`nf4` holds LoRA's base weights in 4 bits (QLoRA).")
    train_vision: Literal["none", "projector", "all"] = setting(
        "none", "Which image parts train too: the projector, or also the encoder. Under LoRA, they get adapters."
    )
    lora: LoraSettings = field(default_factory=LoraSettings)
    activation_checkpointing: bool = setting(False, "Recompute each layer in backward to save memory.", maths=False)
    activation_offloading: bool = setting(
        False, "Checkpoint the layers, and keep their inputs in the host's memory, for long rows.", maths=False
    )
    compile: bool = setting(False, "Fuse the layers' and the head's elementwise work with torch.compile.", maths=False)
    shard: bool = setting(False, "Shard the layers over the processes with FSDP2.", maths=False)
    trust_remote_code: bool = setting(False, "Allow models that bring their own Python code.", maths=False)


# The data


def _as_in_data(**rule: Any) -> Any:
    """Return the field of a key that has the value of its namesake in `data`, unless it is set."""
    return setting(None, "As in `data`.", **rule)


@dataclass(frozen=True)
class ReadingSettings:
    """The keys of `data` that say how rows are read. A source or a set may have its own values."""

    subset: str | None = _as_in_data()
    split: str | None = _as_in_data()
    limit: int | None = _as_in_data(least=1)
    encoding: str | None = _as_in_data()
    columns: dict[str, str] | None = _as_in_data(text=True)
    prompt_template: str | None = _as_in_data(text=True)
    as_chat: bool | None = _as_in_data()
    system: str | None = _as_in_data(text=True)
    chat_template_kwargs: dict[str, Any] | None = _as_in_data(text=True)
    special_tokens: SpecialTokens | None = _as_in_data()
    overlong: Overlong | None = _as_in_data()


@dataclass(frozen=True)
class SourceSettings(ReadingSettings):
    """An item of `data.path`: one of several sources."""

    path: str = setting(REQUIRED, "File, folder, glob, hub name, or `bundled:NAME`.", path=True)
    weight: float = setting(1.0, "How many times an epoch has each of its rows.", above=0, most=1000)


@dataclass(frozen=True)
class DataSettings:
    """`data`: where the rows are, which are held out, and how they become tokens."""

    path: str | list[str | SourceSettings] = setting(
        REQUIRED,
        "File, folder, glob, hub name, or `bundled:NAME`; or a [list of sources](data.md#several-sources).",
        path=True,
    )
    subset: str | None = setting(None, "The subset of a hub data set.", maths=False)
    split: str | None = setting(
        None, "The split to train on, where the data has splits. Default: `train`.", maths=False
    )
    eval_path: str | list[str | SourceSettings] | None = setting(
        None, "Held-out data, in any form that `path` takes.", path=True
    )
    eval_split: str | None = setting(None, "The split of `eval_path`, or else of `path`, to evaluate on.", maths=False)
    eval_fraction: float = setting(0.0, "The share of the rows to hold out, split by prompt.", least=0, below=1)
    eval_limit: int | None = setting(None, "Evaluate on the first N held-out rows.", least=1, maths=False)
    limit: int | None = setting(None, "Read only the first N rows of each source in `path`.", least=1)
    encoding: str | None = setting(
        None,
        "The text files' encoding, as `cp1250`. Default: found from their contents.",
        maths=False,
    )
    columns: dict[str, str] = setting(
        {},
        "Your columns' names, as `{prompt: question, answer: meta.gold}`.",
        maths=False,
        text=True,
    )
    prompt_template: str | None = setting(
        None, "Builds the prompt from columns, as `'Q: {question}'`.", maths=False, text=True
    )
    as_chat: bool = setting(False, "Treat plain strings as user and assistant turns, under the chat template.")
    system: str | None = setting(None, "A system turn for conversations that have none.", text=True)
    chat_template_kwargs: dict[str, Any] = setting(
        {},
        "Options for the template, as `{enable_thinking: false}`. A row's own column wins.",
        text=True,
    )
    special_tokens: SpecialTokens = setting(
        "auto",
        "What a special token's spelling is read as. `auto` is `text`, and refuses rows that are rendered already.",
    )
    chat_template: str | None = setting(
        None,
        "A Jinja file, or a model whose chat template to use. Default: the model's own.",
        path=True,
    )
    processor_kwargs: dict[str, Any] = setting({}, "For the model's image processor, as `{do_image_splitting: false}`.")
    max_length: int | Auto = setting(
        "auto",
        f"Most tokens in a prompt and one completion. `auto` is the model's context, up to {MAX_AUTO_LENGTH:,}.",
        least=2,
    )
    overlong: Overlong = setting(
        "auto",
        "What happens to a longer row. `auto` splits running text, and drops and counts other rows.",
    )
    shuffle: bool = setting(True, "Draw a new order of rows for each epoch.")

    def __post_init__(self) -> None:
        try:
            # Unlike `codecs.lookup`, this also refuses codecs that are not for text, such as hex.
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            message = f"data.encoding: there is no text encoding named {self.encoding}"
            raise InputError(message) from None
        if self.path == []:
            raise InputError("data.path is an empty list")
        if self.eval_path == []:
            raise InputError("data.eval_path is an empty list")

    @property
    def truncates(self) -> bool:
        """Whether the user lets a row lose a part of itself."""
        return self.overlong in ("truncate", "split")

    def sources(self, key: Literal["path", "eval_path"] = "path") -> list[tuple[SourceSettings, "DataSettings"]]:
        """Return each source under `key`, and with it these settings with its own keys in place."""
        entries = getattr(self, key) or []
        if not isinstance(entries, list):
            entries = [entries]
        sources = []
        for entry in entries:
            source = SourceSettings(path=entry) if isinstance(entry, str) else entry
            own = {name: value for name, value in vars(source).items() if value is not None}
            del own["weight"]  # `data` has no such key
            sources.append((source, replace(self, **own)))
        return sources


# Training


@dataclass(frozen=True)
class TrainSettings:
    """`train`: how long to train, and on how many rows at a time."""

    steps: int | None = setting(None, "Steps to train for, cycling the data. Overrides `epochs`.", least=1, maths=False)
    epochs: int = setting(1, "Passes over the data. An epoch's short last batch is trained on.", least=1, maths=False)
    batch_size: int = setting(32, "Rows per step, over all processes. Online, a row is a prompt.", least=1)
    micro_batch_tokens: int | Auto = setting(
        "auto", "Tokens per forward pass. A longer row runs alone.", least=1, maths=False
    )


@dataclass(frozen=True)
class OptimizerSettings:
    """`optimizer`: the optimizer, and the schedule of its learning rate."""

    name: str = setting("adamw", "`adamw`, `adamw_8bit`, `paged_adamw`, `paged_adamw_8bit`, or a class's import path.")
    lr: float = setting(1e-5, "Peak learning rate. The default depends on the recipe and on LoRA.", least=0)
    weight_decay: float = setting(0.0, "Applied to matrices, not to biases and norms.", least=0)
    args: dict[str, Any] = setting({}, "Further arguments for the optimizer, as `{betas: [0.9, 0.95]}`.")
    max_grad_norm: float | None = setting(1.0, "Clip the gradient to this norm. `null` does not clip.", above=0)
    schedule: Literal["constant", "linear", "cosine"] = setting("constant", "How the rate decays after warm-up.")
    warmup_steps: int = setting(0, "Steps over which the rate rises to its peak.", least=0)
    warmup_ratio: float = setting(0.0, "The warm-up as a share of all steps, rounded up.", least=0, most=1)
    in_backward: bool = setting(False, "Update each weight as soon as its gradient is ready.", maths=False)

    def __post_init__(self) -> None:
        if self.warmup_steps and self.warmup_ratio:
            raise InputError("set optimizer.warmup_steps or optimizer.warmup_ratio, and leave the other at 0")


# Evaluating, saving and watching a run


@dataclass(frozen=True)
class SetSettings(ReadingSettings):
    """`eval.sets.NAME`: a further set to evaluate on."""

    path: str | list[str | SourceSettings] = setting(REQUIRED, "In any form that `data.path` takes.", path=True)
    max_length: int | None = _as_in_data(least=2)
    rows: Literal["auto", "prompts", "pairs", "completions"] = setting(
        "auto", "The kind of rows in the set. `auto` goes by the first row."
    )


@dataclass(frozen=True)
class EvalSettings:
    """`eval`: when and on what the model is evaluated, and which step is published."""

    every: int = setting(
        50,
        "Steps between evaluations. Step 0 and the last step are evaluated too.",
        least=1,
        maths=False,
    )
    samples: int = setting(4, "Prompts to complete before and after training, to compare.", least=0, maths=False)
    best: str | None = setting(None, "Publish the step that is best by this metric, as `eval/loss`.", maths=False)
    goal: Literal["auto", "min", "max"] = setting(
        "auto",
        "Whether `best` should be low or high. `auto` knows losses, rewards and accuracies.",
        maths=False,
    )
    patience: int | None = setting(None, "Stop after N evaluations without a new best.", least=1, maths=False)
    temperature: float | None = setting(
        None,
        "To sample held-out prompts at. 0 is greedy. Default: the rollout's.",
        least=0,
        maths=False,
    )
    completions: int = setting(
        1,
        "Samples of each prompt in the final table. Above 1, it has pass@k.",
        least=1,
        most=1024,
        maths=False,
    )
    sets: dict[str, SetSettings] = setting({}, "Further data for the final table, by name.", maths=False)

    def __post_init__(self) -> None:
        if OWN_SET in self.sets:
            raise InputError(f"eval.sets.{OWN_SET}: that is the name of the run's own held-out rows. Choose another")
        if self.temperature == 0 and self.completions > 1:
            raise InputError("eval.completions is above 1, and at eval.temperature=0 they would all be the same")
        if self.patience is not None and self.best is None:
            raise InputError("eval.patience needs eval.best, the metric to watch")


@dataclass(frozen=True)
class CheckpointSettings:
    """`checkpoint`: how often a run is saved."""

    every: int = setting(50, "Steps between checkpoints. The last step is always saved.", least=1, maths=False)
    minutes: float | None = setting(
        30, "Also save when this long has passed since the last checkpoint.", above=0, maths=False
    )
    keep: int = setting(2, "How many of the newest checkpoints to keep.", least=1, maths=False)


@dataclass(frozen=True)
class WandbSettings:
    """`wandb`: logging to Weights & Biases."""

    mode: Literal["disabled", "offline", "online"] = setting("disabled", "Whether and how to log.", maths=False)
    project: str = setting("minirl", "The project to log to.", maths=False)
    entity: str | None = setting(None, "The user or team. Default: wandb's own.", maths=False)
    name: str | None = setting(None, "The run's name. Default: its folder's.", maths=False)


@dataclass(frozen=True)
class ProfileSettings:
    """`profile`: recording steps with torch.profiler."""

    steps: int = setting(0, "How many steps to record with torch.profiler. 0 records none.", least=0, maths=False)
    skip: int = setting(1, "Steps to let pass first.", least=0, maths=False)
    memory: bool = setting(False, "Record allocations too.", maths=False)


# Sampling and rewards


@dataclass(frozen=True)
class RolloutSettings:
    """`rollout`: how completions are sampled and episodes are played."""

    max_new_tokens: int = setting(
        512,
        "Most tokens in a completion, observations included, or in each reply to an agent. "
        "If unset, at most half of the context.",
        least=1,
    )
    temperature: float = setting(1.0, "Divides the logits of sampler, policy and reference alike.", above=0)
    top_k: int | None = setting(None, "Sample from the k likeliest tokens only.", least=1)
    top_p: float = setting(1.0, "Sample from the likeliest tokens that hold this mass.", above=0, most=1)
    correction: Literal["auto", "none"] = setting(
        "auto",
        "`auto` gives tokens importance weights where the sampler is not the training policy.",
        formerly="none",
    )
    stop: list[str] = setting([], "Strings that end a completion, besides the model's own end tokens.", text=True)
    stop_token_ids: list[int] = setting([], "Further tokens that end a completion.", least=0)
    missing_end_penalty: float = setting(0.0, "Taken off the reward of a completion that was cut off.", least=0)
    min_length: int = setting(0, "A completion of fewer tokens, its end included, is too short.", least=0)
    short_penalty: float = setting(1.0, "Taken off the reward of a completion that is too short.", least=0)
    batch_size: int | Auto = setting("auto", "Sequences decoded at once.", least=1, maths=False)
    tools: list[str] = setting([], "Functions that the model may call, each as `file.py:name`.", path=True)
    environment: str | None = setting(None, "A class or factory that makes one for each episode.", path=True)
    agent: str | None = setting(None, "A function that plays each episode through an OpenAI client.", path=True)
    max_turns: int = setting(8, "Most turns that the model takes in an episode.", least=1)
    timeout: float | None = setting(
        None,
        "Seconds for one call of a tool, an environment, an agent or a reward. "
        f"For an agent, `null` is {AGENT_TIMEOUT:g}.",
        above=0,
        most=1e6,
        maths=False,
    )
    parallel_calls: bool = setting(
        True,
        "Call tools, environments and agents on threads, while decoding goes on. Else one at a time.",
        maths=False,
    )

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise InputError("rollout.stop holds an empty string, which would end every completion at once")
        if self.min_length > self.max_new_tokens:
            raise InputError("rollout.min_length is above rollout.max_new_tokens, so every completion is too short")
        if self.agent and (self.tools or self.environment):
            raise InputError("rollout.agent has its own tools and loop, so unset rollout.tools and rollout.environment")

    @property
    def has_episodes(self) -> bool:
        """Whether the model takes several turns, with tools, an environment or an agent between them."""
        return bool(self.tools or self.environment or self.agent)

    def at(self, temperature: float | None) -> "RolloutSettings":
        """Return these settings at another temperature. None keeps theirs, and 0 is greedy."""
        if temperature is None:
            return self
        if temperature == 0:
            # Logits cannot be divided by 0. Keeping only the likeliest token gives the same
            # completion, and leaves the reported log-probs as they are.
            return replace(self, top_k=1)
        return replace(self, temperature=temperature)


@dataclass(frozen=True)
class RewardSettings:
    """`rewards.NAME`: one reward, which is a model or a function."""

    model: str | None = setting(None, "A sequence classifier: hub name, folder, or a run's `reward/`.", path=True)
    label: str | None = setting(None, "For a model with several outputs, the class whose log-odds is the reward.")
    function: str | None = setting(
        None,
        "`file.py:name`, `module:name`, or the built-in `exact_answer` or `math_answer`.",
        path=True,
    )
    weight: float = setting(1.0, "Its weight in the sum.")
    args: dict[str, Any] | None = setting(
        None, "If given, `function` is called once with these, and returns the reward."
    )


# The whole config


@dataclass(frozen=True)
class Config:
    """The settings of a whole run, but for the recipe's own section.

    `rollout` and `rewards` apply to recipes that sample, and to the prompts in `eval.sets`.
    """

    recipe: str = setting(REQUIRED, "The name of a shipped recipe, or a `.py` file of your own.", path=True)
    output_dir: str = setting("", "The run's folder. Default: `runs/<the config's name>`.", maths=False)
    seed: int = setting(0, "Seeds the order of rows, sampling and new weights.", least=0, below=2**32)
    device: Literal["auto", "cuda", "mps", "cpu"] = setting("auto", "`auto` takes the first there is.", maths=False)
    resume: str = setting(
        "auto",
        "`auto` continues the run in `output_dir`, `never` refuses to; or a checkpoint's path.",
        maths=False,
    )
    model: ModelSettings = field(kw_only=True)
    data: DataSettings = field(kw_only=True)
    train: TrainSettings = field(default_factory=TrainSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)
    trackers: list[str] = setting([], "Others to log to, by accelerate's names, as `[tensorboard]`.", maths=False)
    profile: ProfileSettings = field(default_factory=ProfileSettings)
    rollout: RolloutSettings = field(default_factory=RolloutSettings)
    rewards: dict[str, RewardSettings] = field(default_factory=dict)
