"""What keys and ciphertexts have in common."""

from typing import NoReturn


class Saveable:
    """A pickle would be a second file format, unchecked and tied to today's private names."""

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} cannot be pickled. Use its save() and fhe.load(), which also "
            "take an io.BytesIO."
        )
