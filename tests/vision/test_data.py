"""Images as people's data has them."""

import io
import json
import zlib

import datasets
import numpy as np
import pytest
from PIL import Image

import minirl
from minirl import InputError
from minirl.config import load
from minirl.images import image_tokens, pictures_of
from minirl.train.setup import Setup
from minirl.vision import pictures
from tests import toys
from tests.vision import tiny
from tests.vision.test_runs import data_url

QUESTION = {"type": "text", "text": "What is it?"}
REPLY = {"role": "assistant", "content": "Red"}


@pytest.fixture
def read(settings):
    return lambda data, *overrides, recipe="sft": Setup(load(*settings(recipe, "idefics3", *overrides, data=data))).data


def asking(*parts):
    return {"role": "user", "content": list(parts)}


def essence(row):
    return list(map(int, row.prompt)), row.completions, [each.to_pil().tobytes() for each in pictures_of(row.source)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "What is it?", "completion": "Red", "image": "0.png"},
        {"prompt": "What is it?", "completion": "Red", "Images": '["0.png"]'},
        {"prompt": "What is it?", "completion": "Red", "image": {"bytes": None, "path": "0.png"}},
        {"prompt": "What is it?", "completion": "Red", "images": "['0.png']"},
        {"prompt": "What is it?", "completion": "Red", "image": data_url(tiny.picture(0)).partition(",")[2]},
        {"instruction": "<image>What is it?", "output": "Red", "images": ["./0.png"]},
        {
            "conversations": [{"from": "human", "value": "<image>What is it?"}, {"from": "gpt", "value": "Red"}],
            "image": "0.png",
        },
        {"messages": [asking({"type": "image", "text": None, "index": 0}, QUESTION), REPLY], "images": ["0.png"]},
        {"messages": [asking(QUESTION), REPLY], "images": [data_url(tiny.picture(0))]},
        {"messages": [asking({"type": "image", "image": "0.png"}, QUESTION), REPLY]},
        {"messages": [asking({"type": "image_url", "image_url": {"url": data_url(tiny.picture(0))}}, QUESTION), REPLY]},
        {"messages": [{"role": "user", "content": "What is it?", "images": ["0.png"]}, REPLY]},
    ],
)
def test_every_layout_gives_the_same_row(read, row):
    plain = {"prompt": [asking({"type": "image"}, QUESTION)], "completion": [REPLY], "images": ["0.png"]}
    (expected,) = read([plain]).train
    (found,) = read([row]).train
    assert essence(found) == essence(expected)
    assert essence(found)[2] == [tiny.picture(0).tobytes()]


def test_a_pair_of_whole_conversations_has_its_image_once(read):
    question = asking({"type": "image"}, QUESTION)
    row = {"chosen": [question, REPLY], "rejected": [question, REPLY | {"content": "Blue"}], "images": ["0.png"]}
    (found,) = read([row], recipe="dpo").train
    assert [len(image_tokens(part)) for part in (found.prompt, *found.completions)] == [1, 0, 0]


def test_a_pair_may_differ_in_its_images(read):
    def side(*images):
        return [asking(*({"type": "image", "image": name} for name in images), QUESTION), REPLY]

    (plain,) = read([{"prompt": "What is it?", "completion": "Red"}], "data.as_chat=true").train
    for chosen in side("0.png"), side():
        (found,) = read([{"chosen": chosen, "rejected": side("1.png")}], recipe="dpo").train
        for ids, mask in zip(found.completions, found.trained, strict=True):
            assert [id for id, is_trained in zip(ids, mask, strict=True) if is_trained] == plain.completions[0]


def test_a_containers_name_is_no_picture(read):
    row = {"prompt": 'Mend <img src="a"> and <video controls>', "image": "python:3.11"}
    for more in {}, {"images": ["0.png"]}:
        (found,) = read([row | more], recipe="grpo").train
        assert found.columns["image"] == "python:3.11"
        assert len(pictures_of(found.source)) == len(more)


def test_objects_and_image_columns_give_the_same_run(settings):
    rows = [{"prompt": "What?", "completion": "Red", "image": tiny.picture(number)} for number in range(4)]
    as_bytes = [row | {"image": pictures.to_bytes(row["image"])} for row in rows]
    forms = rows, as_bytes, datasets.Dataset.from_list(rows)
    first, *others = (minirl.run(*settings("sft", out=str(n)), data=data) for n, data in enumerate(forms))
    for other in others:
        toys.assert_same_run(first, other)


def test_rows_with_one_text_and_other_images_are_other_prompts(read, tmp_path):
    for number in range(10):
        tiny.picture(number).save(tmp_path / f"{number}.png")
    rows = [{"prompt": "What?", "completion": word, "image": f"{n}.png"} for n in range(10) for word in ("a", "b")]
    data = read(rows, "data.eval_fraction=0.3")
    trained, held_out = ({str(row.columns["image"]) for row in side} for side in (data.train, data.eval))
    assert (len(trained), len(held_out), trained & held_out) == (7, 3, set())


def test_an_images_tokens_are_never_cut(read, model_of):
    row = {"prompt": "the " * 30 + "<image>" + " and" * 30, "completion": "Red", "image": "0.png"}
    (whole,) = read([row]).train
    image_id = json.loads((model_of("idefics3") / "config.json").read_text())["image_token_id"]
    (cut,) = read([row], "data.overlong=truncate", f"data.max_length={len(whole.prompt) + 2}").train
    assert len(cut.prompt) < len(whole.prompt)
    assert cut.prompt.count(image_id) == whole.prompt.count(image_id) > 0
    with pytest.raises(InputError, match="no row is left"):
        read([row], "data.overlong=truncate", "data.max_length=30")


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def test_a_photo_is_read_as_a_viewer_shows_it():
    def shown(data):
        picture = pictures.read(data, None)
        assert picture.size == picture.to_pil().size
        return np.asarray(picture.to_pil()).astype(int)

    colour = tiny.picture(0)
    grey = colour.convert("L")
    exif = Image.Exif()
    exif[0x0112] = 6
    assert (shown(saved(colour.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif)) == colour).all()
    assert abs(shown(saved(colour.convert("CMYK"), "JPEG", quality=100)) - colour).mean() < 2
    for format in "PNG", "TIFF":
        assert (
            shown(saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), format)) == grey.convert("RGB")
        ).all()
    assert (shown(saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG")) == 255).all()
    assert (shown(saved(Image.new("P", (4, 4), 0), "GIF", transparency=0)) == 255).all()
    assert (shown(saved(Image.new("LA", (4, 4), (0, 128)), "PNG")) == 127).all()


def enormous():
    data = bytearray(saved(Image.new("1", (1, 1)), "PNG"))
    data[16:24] = (12_000).to_bytes(4) * 2
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    return bytes(data)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": "gone.png"}, "there is no image .*gone.png"),
        ({"image": "photos/000123"}, "there is no image"),
        ({"image": None, "prompt": "<image>What?"}, "no image for that place"),
        ({"image": ["0.png", None]}, "an empty entry"),
        ({"image": None, "img": {"bytes": None, "path": "0.png"}}, "data.columns.images=img"),
        ({"image": "cut.png"}, "cut.png is damaged"),
        ({"image": "text.png"}, "text.png is damaged, or is none of"),
        ({"image": "huge.png"}, "huge.png has more than 134,217,728 pixels"),
        ({"image": "https://example.test/a.png"}, "fetches no image"),
        ({"image": "data:image/png;base64,A"}, "not valid base64"),
        ({"prompt": "<image> and <image>"}, "places for 2 images, and 1 are given"),
        ({"video": "a.mp4"}, "no video or sound"),
        ({"audio": "a.wav"}, "no video or sound"),
    ],
)
def test_a_bad_row_is_refused_by_its_number(read, tmp_path, changes, message):
    (tmp_path / "cut.png").write_bytes((tmp_path / "0.png").read_bytes()[:70])
    (tmp_path / "text.png").write_text("Not found")
    (tmp_path / "huge.png").write_bytes(enormous())
    good = {"prompt": "What?", "completion": "Red", "image": "0.png"}
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        read([good, good | changes])


def test_a_model_of_text_and_an_unknown_option_are_refused(read, rows, toy):
    with pytest.raises(InputError, match=r"row 1: the row has an image, and .* reads text alone"):
        read(rows, f"model.name={toy}/model")
    with pytest.raises(InputError, match="the processor has no splitting"):
        read(rows, "data.processor_kwargs.splitting=false")


def test_truncation_drops_a_row_that_would_lose_its_image(read):
    turns = [{"role": "user", "content": "<image>Hi"}, REPLY, {"role": "user", "content": "And its colour?"}]
    with pytest.raises(InputError, match="no row is left"):
        read(
            [{"prompt": turns, "completion": [REPLY], "image": "0.png"}], "data.overlong=truncate", "data.max_length=50"
        )


def test_the_cache_follows_the_folder_and_a_dropped_rows_image(settings, tmp_path):
    rows = [{"prompt": "What?", "completion": "Red", "image": f"{name}.png"} for name in ("small", "other")]
    toys.write_rows(tmp_path / "one.jsonl", rows)

    def sizes(folder):
        setup = Setup(
            load(*settings("sft", "qwen3_vl", f"data.path={tmp_path}/{folder}/rows.jsonl", "data.max_length=32"))
        )
        return [row.columns["image"].size for row in setup.data.train]

    for folder, size in ("a", (16, 16)), ("b", (16, 8)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "rows.jsonl").symlink_to(tmp_path / "one.jsonl")
        tiny.picture(0, size).save(tmp_path / folder / "small.png")
        tiny.picture(1, (64, 64)).save(tmp_path / folder / "other.png")
        assert sizes(folder) == [size]
    tiny.picture(1, (16, 16)).save(tmp_path / "b/other.png")
    assert sizes("b") == [(16, 8), (16, 16)]


def test_a_thumbnail_has_nothing_of_its_files_metadata():
    thumbnail = pictures.read(saved(tiny.picture(0), "JPEG", comment="A patient's name"), None).logged()["thumbnail"]
    assert b"patient" not in pictures.to_bytes(thumbnail)
