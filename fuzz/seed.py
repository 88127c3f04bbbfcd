"""Fills `fuzz/corpus` from the golden bytes and from the files that the docs show."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEADER = 6
GOLDEN = {
    "wire": ["to-host", "to-controller", "to-peer-controller"],
    "token": ["token"],
    "package": ["package"],
    "volume": ["manifest"],
}
# Three entries: the root, a directory, and a link in it. Each has a path, six zeros and a content. No segments.
ENTRIES = b"\x03" + bytes(6).join([b"\x00", b"\x00\x01d", b"\x00\x03d/l", b"\x02\x02.."]) + b"\x00"


def golden(name: str) -> list[bytes]:
    """The whole body, and pieces of it, since a list of messages holds each of them somewhere."""
    body = bytes.fromhex((ROOT / "kernel/tests/golden" / f"{name}.hex").read_text())[HEADER:]
    return [body] + [body[start : start + length] for start in range(len(body)) for length in (40, 300)]


def main() -> None:
    seeds = {target: [seed for name in names for seed in golden(name)] for target, names in GOLDEN.items()}
    seeds["volume"].append(ENTRIES)
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    blocks = re.findall(r"```(?:toml|json|text)\n(.*?)```", pages, re.DOTALL)
    keys = set(re.findall(r"^\| `([a-z_.]+)`", pages, re.MULTILINE))
    values = ['"5s"', "2", "true", '["a"]', "{ a = 1 }"]
    blocks += [f'name = "a"\ncommand = ["b"]\n{key} = {value}\n' for key in keys for value in values]
    seeds["peers"] = seeds["workloads"] = [block.encode(code) for block in blocks for code in ("utf-8", "utf-16")]
    for target, inputs in seeds.items():
        corpus = ROOT / "fuzz/corpus" / target
        corpus.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(inputs):
            (corpus / f"seed-{number}").write_bytes(seed)


if __name__ == "__main__":
    main()
