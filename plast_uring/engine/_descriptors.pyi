from typing import final

from .files import Files

def alignment_of(fd: int) -> int: ...
def open_files_allowed() -> int: ...

@final
class Descriptors:
    def __new__(cls, files: Files, direct: bool, advice: str) -> Descriptors: ...
