"""Writes gpt2-medium's batches of every length, and the same batches padded to the longest.

Usage: python lengths.py OUTDIR
"""

import sys
from pathlib import Path

import torch

BATCHES, ROWS, SHORTEST, LONGEST, VOCABULARY = 200, 8, 64, 1024, 50257


def main(folder: Path) -> None:
    torch.manual_seed(0)
    lengths = [LONGEST, *torch.randint(SHORTEST, LONGEST + 1, (BATCHES - 1,)).tolist()]
    tokens = torch.randint(VOCABULARY, (BATCHES, ROWS, LONGEST))
    cut = [(rows[:, :length].clone(),) for rows, length in zip(tokens, lengths, strict=True)]
    torch.save(cut, folder / "as-they-come.pt")
    torch.save([(rows.clone(),) for rows in tokens], folder / "padded.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
