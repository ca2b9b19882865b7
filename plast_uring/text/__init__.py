"""Reading documents from text files. Each format has a reader; `base.py` says what one must offer."""
