"""What the engine's tests share: toy engines, and the stock model's word on a sample."""

import contextlib

import numpy as np
import torch

from minirl import seeds
from minirl.api.generate import Generation
from minirl.engine.generator import generate_all
from minirl.engine.sampling import uniforms
from minirl.models.policy import Policy
from tests import toys


def engine_of(model, slots=4, autocast=contextlib.nullcontext, **options):
    return toys.engine(Policy(model, None, "toy", autocast), slots, **options)


def draws_for(rows, new_tokens, seed=0):
    return uniforms(rows, new_tokens, seeds.generator(seed))


def generation(engine, prompts, params, seed=0):
    """Return what `minirl.generate` would, from this engine."""
    samples = generate_all(engine, prompts, params, draws_for(len(prompts), params.max_new_tokens, seed))
    return Generation.of(samples, params.max_new_tokens, engine.policy.model.device)


def some_tokens(rng, most):
    return [rng.randrange(toys.VOCABULARY) for _ in range(rng.randint(1, most))]


@torch.no_grad()
def assert_sampled_from(model, context, draws, sample, temperature=1.0):
    """Each token is where its draw falls in the model's own distribution, given all before it."""
    logits = model(torch.tensor([context + sample.tokens])).logits[0, len(context) - 1 : -1]
    probs = (logits.double() / temperature).softmax(-1)
    places = np.arange(len(sample.tokens))
    upper = probs.cumsum(-1)[places, sample.tokens].numpy()
    own = probs[places, sample.tokens].numpy()
    assert len(places)
    assert (upper - own - 1e-5 < draws[places]).all()
    assert (draws[places] < upper + 1e-5).all()
    np.testing.assert_allclose(sample.scores[:, 0], np.log(own), atol=1e-4)


@contextlib.contextmanager
def feeding(engine, failing=(), error=torch.OutOfMemoryError):
    """Give the number of tokens in each forward pass. Those numbered in `failing` raise late."""
    model = engine.policy.model
    fed = []

    def count(module, args, output):
        fed.append(args[0].numel())

    def fail(module, args):
        if len(fed) - 1 in failing:
            raise error

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(count))
        if failing:
            hooks.enter_context(model.base_model.layers[-1].register_forward_pre_hook(fail))
        yield fed
