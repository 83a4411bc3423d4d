"""Text files as people save them."""

import pytest

from prune_kit.recipes import TextFile
from tests.recipes.samples import write_text_model

LINES = ["a good film", "größe two", "very " * 30 + "bad"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_text_model(folder := tmp_path_factory.mktemp("model"))
    return str(folder)


@pytest.mark.parametrize("text", ["\n".join(LINES), "\ufeff" + "\r\n".join(LINES) + "\r\n", " \r\r".join(LINES)])
def test_each_line_is_one_example_up_to_the_models_last_position(tmp_path, model, text):
    (path := tmp_path / "lines.txt").write_bytes(text.encode())
    data = TextFile(path=str(path), tokenizer=model)
    (batch,) = data.train_dataloader()
    assert data.lines == LINES and sorted(batch["attention_mask"].sum(1).tolist()) == [4, 5, 16]
    assert {data.tokenizer.text(ids) for ids in batch["input_ids"]} == {*LINES[:2], " ".join(["very"] * 14)}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "größe".encode("cp1252"), "not UTF-8"),
        ("a.txt", "good".encode("utf-16"), "not UTF-8"),
        ("a.txt", "good".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b" \n\n", "holds no text"),
        ("a.csv", b"text,label\ngood,1", "has fields"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, model, name, content, cause):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        TextFile(path=str(path), tokenizer=model)
