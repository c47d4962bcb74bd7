"""One measurement for against_trl.py or gpu.py: `measure.py JOB.json` does the job and writes the result beside it.

The peers' environments have no minirl, so each side imports what it needs for itself.
"""

import contextlib
import importlib
import importlib.util
import itertools
import json
import random
import re
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

if importlib.util.find_spec("unsloth"):  # only its own environment has it, and it must come before transformers
    import unsloth  # noqa: F401

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

LR = 1e-6
DEFAULTS = {"precision": "fp32", "checkpointing": False, "repeats": 1, "group": 1, "continuous": False, "rank": 0}


class Stopwatch:
    """Runs from its creation, except inside `paused()` and inside imports, which both sides put off until first use."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.depth = 0  # of pauses within each other
        importlib._bootstrap._find_and_load = self.paused()(importlib._bootstrap._find_and_load)
        self.start = self.now()

    def now(self) -> float:
        if self.device == "cuda" and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    @contextlib.contextmanager
    def paused(self):
        self.depth += 1
        since = self.now()
        try:
            yield
        finally:
            self.depth -= 1
            if not self.depth:
                self.start += self.now() - since

    def stop(self) -> dict:
        seconds = self.now() - self.start
        if self.device == "cuda":
            return {"seconds": seconds, "bytes": torch.cuda.max_memory_allocated()}
        kilobytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
        return {"seconds": seconds, "bytes": int(kilobytes) * 1024}


def scatter(completion_ids, **_):
    """A reward that costs nothing and differs within a group, so that there is no group to skip."""
    return [sum(ids) % 101 / 100 for ids in completion_ids]


def differences(totals: list) -> list:
    return [after - before for before, after in itertools.pairwise(totals)]


def read_rows(job) -> list[dict]:
    return [json.loads(line) for line in Path(job.rows).read_text().splitlines()]


def load(job, name: str, kind: str = "AutoModelForCausalLM"):
    dtype = torch.bfloat16 if job.precision == "bf16" else torch.float32
    return getattr(transformers, kind).from_pretrained(name, dtype=dtype, use_kernels=False).to(job.device)


def padding_tokenizer(job):
    """With a pad token that is not the end token and is all but never sampled, as TRL's PPO needs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model, padding_side="left")
    if tokenizer.pad_token_id in (None, tokenizer.eos_token_id):
        spare = set(tokenizer.added_tokens_decoder) - {tokenizer.eos_token_id}
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(max(spare, default=len(tokenizer) - 2))
    return tokenizer


def count_tokens(sampled: torch.Tensor, stop: int | None) -> int:
    """Return the number of tokens up to each row's first `stop`, which counts."""
    return sum(row.index(stop) + 1 if stop in row else len(row) for row in sampled.tolist())


@contextlib.contextmanager
def patched(patches: dict):
    """Replaces functions of minirl by their paths. A replacement that is never called would falsify the measurement."""
    unused = set(patches)

    def noting(path: str):
        def replacement(*args, **options):
            unused.discard(path)
            return patches[path](*args, **options)

        return replacement

    with contextlib.ExitStack() as stack:
        for path in patches:
            stack.enter_context(mock.patch(f"minirl.{path}", noting(path)))
        yield
    assert not unused, f"minirl no longer calls {unused}"


def minirl_patches(job, watch: Stopwatch) -> dict:
    """Return the patches that make minirl's work the peer's, and switch off what the job is `without`."""
    from minirl.models import lora
    from minirl.models.packing import Padded
    from minirl.models.source import ModelSource

    patches = {"models.source.ModelSource.weights": watch.paused()(ModelSource.weights)}
    if job.rank:  # the peers too get their adapters as a part of loading
        patches["models.lora.add"] = watch.paused()(lora.add)
    if job.stop is not None or (job.even and job.new):  # TRL stops at one token only, and the even cases at none
        patches["chat.format.ChatFormat.stop_ids"] = lambda *_: []
    if "packing" in job.without:
        patches["models.selfcheck.choose_layout"] = lambda model, name: (Padded, None)
    if "head" in job.without:
        patches["models.selfcheck.check_head"] = lambda *_: 1 / 0  # so the model's own logits are used
    if "kernels" in job.without:
        patches["models.load.use_fast_layers"] = lambda *_, **__: []
        patches["train.learner.accumulating_in_place"] = contextlib.nullcontext
    return patches


def minirl_config(job) -> dict:
    tree = {
        "recipe": job.kind,
        "seed": job.seed,
        "device": job.device,
        "model": {"name": job.model, "precision": job.precision, "activation_checkpointing": job.checkpointing},
        "data": {"path": job.rows, "max_length": job.max_length, "overlong": "truncate", "shuffle": False},
        "train": {"steps": job.steps, "batch_size": job.batch},
        "optimizer": {"lr": LR},
    }
    if job.new:
        stops = [] if job.stop is None else [job.stop]
        tree["rollout"] = {"max_new_tokens": job.new, "temperature": job.temperature, "stop_token_ids": stops}
    if job.kind == "ppo":
        tree["ppo"] = {"epochs": 1, "minibatches": 1, "critic": {"mode": "separate", "name": job.reward_model}}
        tree["rewards"] = {"model": {"model": job.reward_model}}
    if job.kind == "grpo":
        tree["grpo"] = {"group_size": job.group}
        tree["rewards"] = {"scatter": {"function": f"{__file__}:scatter"}}
    if job.rank:
        tree["model"]["lora"] = {"rank": job.rank}
    if job.kind == "distill":
        tree["distill"] = {"teacher": job.teacher}
    return tree


def minirl_train(job, watch: Stopwatch) -> dict:
    from minirl import config
    from minirl.allocation import tune_allocators
    from minirl.train.setup import Setup
    from minirl.train.trainer import Trainer

    if "allocator" not in job.without:
        tune_allocators()
    loaded = config.load(minirl_config(job), job.overrides)
    with patched(minirl_patches(job, watch)):
        setup = Setup(loaded)
        trainer = Trainer(setup)
        paths = setup.paths()
        start = watch.now()
        trainer.score_references()
        reference = (watch.now() - start) / job.steps  # the peers score it in each step
        examples = []
        tokens = []
        lines = []
        for step in range(1, job.steps + 1):
            batch = trainer.batch(step)
            lines.append(trainer.step(batch, 1.0))
            examples += batch.examples
            sampled = round(lines[-1].get("completion_length", 0) * len(batch) * job.group)
            tokens.append(sampled or sum(len(c) for example in batch.examples for c in example.completions))
        result = watch.stop()
    return result | {
        "prompt_tokens": sum(len(example.prompt) for example in examples),
        "tokens": sum(tokens),
        "step_tokens": tokens,
        "step_seconds": [line["step_seconds"] + reference for line in lines],
        "paths": paths,
        "metrics": lines,
    }


def with_adapters(job):
    """Unsloth's model with minirl's default adapters: on every linear layer, with an alpha of 32."""
    from unsloth import FastLanguageModel

    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    options = {"r": job.rank, "lora_alpha": 32, "target_modules": targets}
    common = {"use_gradient_checkpointing": job.checkpointing, "max_seq_length": job.max_length}
    model, _ = FastLanguageModel.from_pretrained(job.model, dtype=torch.float32, load_in_4bit=False, **common)
    return FastLanguageModel.get_peft_model(model, **options, **common)


def trl_train(job, watch: Stopwatch) -> dict:
    """With Unsloth too, which patches TRL's trainers as it is imported."""
    import datasets

    module = importlib.import_module(f"trl.experimental.{job.kind}" if job.kind in ("ppo", "bco") else "trl")
    name = "Distillation" if job.kind == "distill" else job.kind.upper()
    config = getattr(module, f"{name}Config")
    trainer_class = getattr(module, f"{name}Trainer")
    tokenizer = padding_tokenizer(job)
    rows = datasets.Dataset.from_list(read_rows(job))
    counts = []  # of completions' tokens
    options = {
        "output_dir": job.scratch,
        "seed": job.seed,
        "use_cpu": job.device == "cpu",
        "bf16": job.precision == "bf16",
        "fp16": job.precision == "fp16-mixed",
        "gradient_checkpointing": job.checkpointing,
        "optim": "adamw_torch_fused",
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "max_steps": job.steps,
        "per_device_train_batch_size": job.micro,
        "gradient_accumulation_steps": job.batch * job.group // job.micro,
        "report_to": "none",
        "logging_strategy": "no",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    with watch.paused():
        parts = {"model": with_adapters(job) if job.rank else load(job, job.model)}
        if job.kind == "distill":
            parts["teacher_model"] = load(job, job.teacher)
        elif job.kind not in ("grpo", "sft") and not job.rank:
            parts["ref_model"] = load(job, job.model)
        if job.kind == "ppo":
            for name in "reward_model", "value_model":
                parts[name] = load(job, job.reward_model, "AutoModelForSequenceClassification")

    if job.kind == "ppo":
        rows = datasets.Dataset.from_dict({"input_ids": tokenizer(list(rows["prompt"]))["input_ids"]})
        options |= {"total_episodes": len(rows), "num_ppo_epochs": 1, "num_sample_generations": 0}
        options |= {"response_length": job.new, "temperature": job.temperature, "stop_token_id": job.stop}
        generate = module.ppo_trainer.batch_generation

        def counted(model, queries, *rest):
            sequences, logits = generate(model, queries, *rest)
            counts.append(count_tokens(sequences[:, queries.shape[1] :], job.stop))
            return sequences, logits

        module.ppo_trainer.batch_generation = counted
    elif job.kind == "grpo":
        options |= {"num_generations": job.group, "max_completion_length": job.new, "temperature": job.temperature}
        options |= {"shuffle_dataset": False, "generation_kwargs": {"min_new_tokens": job.new} if job.even else None}
        if job.stop is not None:  # TRL ends a completion at the end token alone
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(job.stop)
            parts["model"].config.eos_token_id = parts["model"].generation_config.eos_token_id = job.stop

        def reward(completion_ids, **_):
            counts.extend(map(len, completion_ids))
            return scatter(completion_ids)

        parts["reward_funcs"] = reward
    elif job.kind == "distill":
        options |= {"max_completion_length": job.new, "temperature": job.temperature, "shuffle_dataset": False}
        generate = trainer_class._generate_single_turn

        class Counting(trainer_class):
            def _generate_single_turn(self, *args, **keywords):
                completions = generate(self, *args, **keywords)
                counts.extend(map(len, completions))
                return completions

        trainer_class = Counting
    else:
        tokenizer.padding_side = "right"
        options |= {"max_length": job.max_length, "train_sampling_strategy": "sequential"}

    trainer = trainer_class(args=config(**options), processing_class=tokenizer, train_dataset=rows, **parts)
    if job.kind == "ppo":  # otherwise, in the data's last batch, it makes an update of every micro-batch
        trainer.accelerator.gradient_state.plugin_kwargs["sync_with_dataloader"] = False
    updates = []
    times = [watch.now()]
    sampled = [0]

    def stepped(optimizer, *_) -> None:
        updates.append(optimizer.defaults["fused"])
        times.append(watch.now())
        sampled.append(sum(counts))

    register_optimizer_step_post_hook(stepped)
    trainer.train()
    result = watch.stop()
    assert updates == [True] * job.steps, f"wanted {job.steps} fused updates, not {updates}"
    for row in [] if job.new else trainer.train_dataset:
        counts += [len(row.get(name, ())) for name in ("chosen_ids", "rejected_ids", "completion_ids")]
        counts.append(sum(label >= 0 for label in row.get("completion_labels", row.get("labels", ()))))
    tokens = differences(sampled) if job.new else [sum(counts) / job.steps] * job.steps
    return result | {"tokens": sum(counts), "step_tokens": tokens, "step_seconds": differences(times)}


def sample(job, watch: Stopwatch) -> dict:
    with watch.paused():
        tokenizer = padding_tokenizer(job)
        model = load(job, job.model)
        if job.device == "cpu":  # loading takes more memory than sampling does, so the peak starts again
            Path("/proc/self/clear_refs").write_text("5")
    texts = [row["prompt"] for row in read_rows(job) for _ in range(job.group)]
    options = {"max_new_tokens": job.new, "temperature": job.temperature}
    prompts = tokenizer(texts)["input_ids"]
    stops = [] if job.stop is None else [job.stop]

    def peer() -> int:
        torch.manual_seed(job.seed)
        inputs = tokenizer(texts, padding=True, return_tensors="pt").to(job.device)
        model.generation_config = transformers.GenerationConfig(
            do_sample=True, top_k=0, eos_token_id=job.stop, pad_token_id=tokenizer.pad_token_id, **options
        )
        if job.continuous:
            pages = len(prompts) * (job.max_length // 256 + 1)  # by default it would take most of the memory
            room = transformers.ContinuousBatchingConfig(num_blocks=pages, max_batch_tokens=512)
            outputs = model.generate_batch(prompts, model.generation_config, room, progress_bar=False).values()
            assert [output.error for output in outputs] == [None] * len(prompts)
            return sum(len(output.generated_tokens) for output in outputs)
        return count_tokens(model.generate(**inputs)[:, inputs["input_ids"].shape[1] :], job.stop)

    def ours() -> int:
        import minirl
        from minirl.engine.decoder import Decoder
        from minirl.engine.generator import Paths

        uncached = {"engine.generator.choose_paths": lambda policy, compiled: Paths(Decoder)}
        with patched({} if job.cache or tokens else uncached):  # the first call's choice is kept
            return int(minirl.generate(model, prompts, stop_token_ids=stops, seed=job.seed, **options).mask.sum())

    times = [watch.now()]
    tokens = []
    for _ in range(job.repeats):
        with torch.autocast(job.device, torch.float16, enabled=job.precision == "fp16-mixed"):
            tokens.append(peer() if job.side == "peer" else ours())
        times.append(watch.now())
    result = watch.stop() | {"tokens": sum(tokens), "prompt_tokens": job.repeats * sum(map(len, prompts)) // job.group}
    if job.side != "peer":
        from minirl.api.generate import _proved

        proved = _proved[model]
        result["paths"] = {"policy": [proved.policy.layout.description, proved.paths.description]}
    return result | {"step_tokens": tokens, "step_seconds": differences(times)}


def throughput(job, watch: Stopwatch) -> dict:
    """nano-vllm's workload: requests of random tokens, each with a length of its own to sample and no end token."""
    draw = random.Random(0)
    prompts = [draw.choices(range(job.vocab), k=draw.randint(*job.lengths)) for _ in range(job.batch)]
    lengths = [draw.randint(*job.lengths) for _ in prompts]
    make_engine = vllm_engine if job.side == "peer" else minirl_engine
    generate, found = make_engine(job, watch)
    generate([[number % job.vocab] * 8 for number in range(job.batch)], [8] * job.batch)  # compiles and captures
    start = watch.now()
    tokens = generate(prompts, lengths)
    seconds = watch.now() - start
    assert tokens == sum(lengths)
    return watch.stop() | found | {"tokens": tokens, "step_tokens": [0, tokens], "step_seconds": [0, seconds]}


def minirl_engine(job, watch: Stopwatch) -> tuple:
    """Return a function that samples so many tokens after each prompt and counts them, and the paths that it takes."""
    from minirl import seeds
    from minirl.allocation import BatchSize
    from minirl.engine.generator import Engine, generate_all
    from minirl.engine.sampling import SamplingParams, uniforms
    from minirl.models.fast_layers import use_fast_layers
    from minirl.models.layers import Activations
    from minirl.models.policy import Policy

    with watch.paused():
        model = load(job, job.model).requires_grad_(False)
        model = model.half() if job.precision == "fp16-mixed" else model
    use_fast_layers(model, "policy", gradients=False)
    policy = Policy(model, None, "policy", contextlib.nullcontext)
    policy.wrap_layers(Activations(), compiled=True)
    config = model.config
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    row_bytes = 1.5 * sum(job.lengths) * token_bytes  # a row of the mean length, in a pool that has room to grow
    slots = min(job.batch, int(0.8 * torch.cuda.mem_get_info()[0] / row_bytes))
    engine = Engine(policy, BatchSize("batch_size", slots, model.device), online=True)

    def generate(prompts: list[list[int]], lengths: list[int]) -> int:
        draws = uniforms(len(prompts), max(lengths), seeds.generator(0))
        draws = [own[:length] for own, length in zip(draws, lengths, strict=True)]
        samples = generate_all(engine, prompts, SamplingParams(max(lengths), job.temperature), draws)
        return sum(len(sample.tokens) for sample in samples)

    return generate, {"paths": {"policy": [*policy.paths(), engine.paths.description, f"{slots} slots"]}}


def vllm_engine(job, watch: Stopwatch) -> tuple:
    """As `minirl_engine`. vLLM works in a process of its own, whose memory is not seen here."""
    import vllm

    dtype = "bfloat16" if job.precision == "bf16" else "float16"
    engine = vllm.LLM(job.model, dtype=dtype, max_model_len=4096, skip_tokenizer_init=True)

    def generate(prompts: list[list[int]], lengths: list[int]) -> int:
        options = {"temperature": job.temperature, "ignore_eos": True, "detokenize": False}
        params = [vllm.SamplingParams(max_tokens=length, **options) for length in lengths]
        outputs = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    return generate, {"bytes": None}


def matmul_peak(job, watch: Stopwatch) -> dict:
    """Return the best FLOP/s of each way to multiply."""
    from minirl.ops.cpu import product

    size = getattr(job, "size", 2048 if job.device == "cpu" else 8192)
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16-mixed": torch.float16}[job.precision]
    x, weight = torch.randn(2, size, size, device=job.device, dtype=dtype)

    def rate(multiply) -> float:
        start = watch.now()
        multiply(x, weight)
        return 2 * size**3 / (watch.now() - start)

    ways = {"F.linear": torch.nn.functional.linear, "minirl.ops.cpu.product": product}
    machine = torch.cuda.get_device_name() if job.device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    return {"rates": {name: max(rate(way) for _ in range(10)) for name, way in ways.items()}, "machine": machine}


if __name__ == "__main__":
    path = Path(sys.argv[1])
    job = SimpleNamespace(**DEFAULTS | json.loads(path.read_text()))
    torch.zeros(1, device=job.device)  # starting the device is no side's work
    others = {"peak": matmul_peak, "sample": sample, "throughput": throughput}
    work = others.get(job.kind, trl_train if job.side == "peer" else minirl_train)
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    path.with_suffix(".out").write_text(json.dumps(work(job, Stopwatch(job.device)) | {"versions": versions}))
