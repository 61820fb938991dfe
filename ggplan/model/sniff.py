"""Names the files that people mistake for a GGUF."""

_OLD_GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg", b"nsgg")
_CONVERT = "Convert it with llama.cpp's convert_hf_to_gguf.py, or download a GGUF of the model."


def describe_foreign_file(start: bytes) -> str:
    """Why a file that begins with `start` is not a GGUF, and what to do."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "the file is empty. Download it again."
    if b"GGUF".startswith(start):
        return f"the header is cut short: the file ends at byte {len(start)}. Download it again."
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model. Run `git lfs pull` to fetch the file."
    if text.startswith(b"<"):
        return "this is an HTML page, not the model. Download from the file's /resolve/ link, not its /blob/ page."
    if start[8:9] == b"{" and start[5:8] == b"\0\0\0":
        return f"this is a safetensors file. {_CONVERT}"
    if start.startswith(_OLD_GGML_MAGICS):
        return "this is the old GGML format, which llama.cpp no longer loads. Download a GGUF of the model."
    if start.startswith(b"PK\x03\x04"):
        return f"this is a zip archive or a PyTorch checkpoint. {_CONVERT}"
    if not start.strip(b"\0"):
        return "the file starts with zeros, as an unfinished download does. Finish the download."
    return f"this is not a GGUF file: it starts with {start[:8]!r}. Give the path of a .gguf model."
