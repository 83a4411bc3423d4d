"""A text file of one example a line, and a hub model's tokenizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from prune_kit.recipes.hub import find_hub_model, loading
from prune_kit.recipes.order import spread

_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xls", ".xlsx")
_PADDED_TO = 8  # batches of one length can be joined into larger ones


class Tokenizer:
    """A Hugging Face model's tokenizer, set to pad on the right and to truncate at the model's longest input."""

    def __init__(self, name: str) -> None:
        source, config = find_hub_model(name)
        import transformers

        with loading(f"The tokenizer of {name}"):
            own = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False, padding_side="right")
        if not own.get_vocab().keys() - own.get_added_vocab().keys():  # with no files, it is built empty
            raise FileNotFoundError(f"{name} has no tokenizer. Save one into it with tokenizer.save_pretrained.")
        if own.pad_token is None:  # the mask hides whichever token pads
            own.pad_token = own.eos_token or own.convert_ids_to_tokens(0)
        positions = config.get("max_position_embeddings") or config.get("n_positions") or own.model_max_length
        self._own, self.longest, self.pad_id = own, min(own.model_max_length, positions), own.pad_token_id

    def __call__(self, lines: Sequence[str], max_length: int, *, exactly: bool = False) -> dict[str, Tensor]:
        length = min(max_length, self.longest)
        options: dict[str, Any] = {"truncation": True, "max_length": length, "return_attention_mask": True}
        options |= {"padding": "max_length"} if exactly else {"padding": "longest"}
        options |= {} if length % _PADDED_TO else {"pad_to_multiple_of": _PADDED_TO}
        return dict(self._own(list(lines), return_tensors="pt", **options))

    def text(self, ids: Sequence[int]) -> str:
        return self._own.decode(ids, skip_special_tokens=True)

    def token(self, number: int) -> str:
        return self._own.decode([number])


class TextFile(LightningDataModule):
    """A UTF-8 file with one example a line, and no labels. Empty lines are left out.

    Args:
        path: The file.
        tokenizer: The Hugging Face model whose tokenizer to use. The command takes the model's.
        batch_size: Lines a batch.
        max_length: Tokens to keep of a line, if the model takes that many.

    Raises:
        ValueError: If there is no tokenizer, or a size is below 1.

    Example:
        >>> from prune_kit.recipes import TextFile
        >>> len(TextFile(path="lines.txt", tokenizer="my-bert").lines)
        3
    """

    def __init__(self, *, path: str, tokenizer: str | None = None, batch_size: int = 16, max_length: int = 128) -> None:
        super().__init__()
        if batch_size < 1 or max_length < 1:
            raise ValueError(f"batch_size and max_length must be at least 1, got {batch_size} and {max_length}.")
        self.save_hyperparameters(logger=False)
        self.lines = _lines_of(Path(path).expanduser())
        if tokenizer is None:
            raise ValueError(f"{path} needs a tokenizer. Name a Hugging Face model with --data.tokenizer.")
        self.tokenizer, self.batch_size, self.max_length = Tokenizer(tokenizer), batch_size, max_length
        self._by_ids: dict[int, str] = {}

    def train_dataloader(self) -> DataLoader:
        lines: Any = self.lines
        return DataLoader(lines, self.batch_size, sampler=spread(range(len(lines))), collate_fn=self._encode)

    def _encode(self, lines: list[str]) -> dict[str, Tensor]:
        batch = self.tokenizer(lines, self.max_length)
        for line, ids, mask in zip(lines, batch["input_ids"], batch["attention_mask"]):
            self._by_ids[hash(tuple(ids[mask > 0].tolist()))] = line
        return batch

    def line_of(self, ids: Sequence[int]) -> str:
        """A line that has been read, as the file has it. Decoding its tokens would lose its case and its spaces."""
        return self._by_ids.get(hash(tuple(ids))) or self.tokenizer.text(ids)


def _lines_of(path: Path) -> list[str]:
    if path.suffix.lower() in _TABLES:
        raise ValueError(f"{path} has fields, which would be read as text. Save only the texts, one a line, as .txt.")
    if not path.is_file():
        raise FileNotFoundError(f"The text file {path.absolute()} does not exist.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text, so save it as that: {error}") from error
    if "\0" in text:  # as in UTF-16, which may decode without an error
        raise ValueError(f"{path} is not UTF-8 text, so save it as that: it holds a zero byte.")
    if not (lines := [line.strip() for line in text.split("\n") if line.strip()]):
        raise ValueError(f"{path} holds no text.")
    return lines
