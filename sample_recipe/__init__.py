"""How the bundled `sample` model is made: its world, its tokenizer and its training. See docs/sample.md."""
