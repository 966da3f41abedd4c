"""`finetune.py` on distilgpt2, with short sequences. It takes the same options."""

from pathlib import Path

from finetune import DISTILGPT2, main

if __name__ == "__main__":
    main(model=DISTILGPT2, context=64, output=Path("build/finetune_distilgpt2.png"))
