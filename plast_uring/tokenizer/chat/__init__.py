"""Conversations to ids and masks.

A row becomes a `Conversation` (`conversations.py`). The model's template renders it (`sandbox.py`), once a probe of the
same shape has shown that nothing gets lost (`template.py`), and `answers.py` finds what the model must write.
`encoding.py` turns that into ids, and a bit for each. Only `Chat` is imported here, since the rest needs jinja2.
"""

from .options import Chat

__all__ = ["Chat"]
