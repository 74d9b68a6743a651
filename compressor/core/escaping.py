"""Escape text from users' files before it is written to a terminal."""


def escape_control_characters(text: str) -> str:
    """Replace each non-printable character, including newlines and surrogates, by its escape."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )
