"""Whatever is written in a config or an override, the result is settings or one message."""

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from minirl import InputError, config
from minirl.cli import main
from minirl.config import schema

BASE = "recipe: ppo\nmodel:\n  name: m\ndata:\n  path: d\nrewards:\n  r:\n    function: exact_answer\n"
KEYS = [key for key in schema.flatten(config.load(yaml.safe_load(BASE)).tree()) if key != "recipe"]
KEYS += ["model", "rewards", "rewards.s", "rewards.s.weight", "data.path.0", "data.columns.a", "optimizer.args.x"]
WORDS = r"""
null true auto 0 1 -1 0.5 1e30 1e400 1e-99999999 nan .inf 0x1F ??? <<: &a *a --- a é \ud83d \U00110000
!!int !!float !!bool !!binary !!set !!timestamp !!omap !!python/none
${ ${seed} ${model} ${model.name} ${oc.env:NOT_SET} ${oc.decode: ${.} ${..} \${
"""
PIECES = [*"[]{},:-?*&!|>#'\"\\%@`~=. \n\t\0\x1b\xa0\ufeff\ud83d\udcff", *WORDS.split(), ": ", "9" * 5000]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=6).map("".join)
keys = st.sampled_from(KEYS)
lines = texts | st.builds("{}: {}".format, keys, texts)
places = st.just(len(BASE)) | st.integers(0, len(BASE))

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
short_or_long = pytest.mark.parametrize("examples", [40, pytest.param(300, marks=pytest.mark.release)])


def assert_settings_or_one_message(path, overrides=()):
    """Settings must also come back unchanged from the file that a run saves."""
    try:
        job = config.load(path, overrides)
    except InputError:
        return
    path.write_text(yaml.safe_dump(job.tree(), allow_unicode=True), "utf-8")
    assert config.load(path).tree() == job.tree()


@short_or_long
def test_any_override(tmp_path, examples):
    path = tmp_path / "mine.yaml"

    @settings(seeded, max_examples=examples)
    @given(key=keys | texts, value=texts)
    def check(key, value):
        path.write_text(BASE)
        assert_settings_or_one_message(path, [f"{key}={value}"])

    check()


@short_or_long
def test_any_file(tmp_path, examples):
    path = tmp_path / "mine.yaml"

    @settings(seeded, max_examples=examples)
    @given(line=lines, place=places)
    def check(line, place):
        text = BASE[:place] + line + BASE[place:]
        path.write_bytes(text.encode(errors="surrogatepass"))
        assert_settings_or_one_message(path)

    check()


# Small files that stand for enormous ones: by aliases of aliases, and by references to references.
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
DOUBLING = "optimizer.args:\n  a0: x\n" + "".join(f"  a{n + 1}: ${{.a{n}}}${{.a{n}}}\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "override", "words"),
    [
        (ALIASES, "seed=0", "at most 10,000 keys and values"),
        ("a: &a [*a]", "seed=0", "inside itself"),
        (DOUBLING, "seed=0", "at most 200 references"),
        ("#" * 1_000_001, "seed=0", "at most 1,000,000 characters"),
        ("a: " + "[" * 5000, "seed=0", "nested more than 8 deep"),
        ("seed: !!int abc", "resume=auto", "is no !!int"),
        ("", "data.limit=1e30", "data.limit"),
        ("", "a." * 450 + "a=1", "nested more than 8 deep"),
        ('rollout.stop: "\\ud83d"', "seed=0", "half a character"),
        ("", "output_dir=" + "a" * 300, "too long for a path"),
    ],
    ids=lambda value: value[:20],
)
def test_past_a_limit_there_is_one_short_message(tmp_path, capsys, text, override, words):
    (tmp_path / "mine.yaml").write_text(BASE + text)
    assert main(["run", str(tmp_path / "mine.yaml"), override]) == 2
    said = capsys.readouterr().err
    assert words in said
    assert len(said) < 500
