"""Fills `fuzz/corpus` from the golden bytes and from the files that the docs show."""

import gzip
import io
import re
import tarfile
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


def layer(flavour: int) -> bytes:
    """One entry of each kind, with links that would lead to the file that the target watches."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=flavour) as tar:
        for name, kind, target in [
            ("etc", tarfile.DIRTYPE, ""),
            ("etc/passwd", tarfile.REGTYPE, ""),
            ("up", tarfile.SYMTYPE, ".."),
            ("up/victim", tarfile.REGTYPE, ""),
            ("hard", tarfile.LNKTYPE, "../victim"),
            ("etc/.wh..wh..opq", tarfile.REGTYPE, ""),
            (".wh.up", tarfile.REGTYPE, ""),
            ("long" * 30, tarfile.FIFOTYPE, ""),
        ]:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname, entry.mode = kind, target, 0o755
            entry.pax_headers = {"SCHILY.xattr.user.a": "b"} if kind == tarfile.DIRTYPE else {}
            tar.addfile(entry)
    return packed.getvalue().rstrip(b"\0") + bytes(1024)


def main() -> None:
    seeds = {target: [seed for name in names for seed in golden(name)] for target, names in GOLDEN.items()}
    seeds["volume"].append(ENTRIES)
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    blocks = re.findall(r"```(?:toml|json|text)\n(.*?)```", pages, re.DOTALL)
    keys = set(re.findall(r"^\| `([a-z_.]+)`", pages, re.MULTILINE))
    values = ['"5s"', "2", "true", '["a"]', "{ a = 1 }"]
    blocks += [f'name = "a"\ncommand = ["b"]\n{key} = {value}\n' for key in keys for value in values]
    seeds["peers"] = seeds["workloads"] = [block.encode(code) for block in blocks for code in ("utf-8", "utf-16")]
    seeds["reference"] = [b"postgres:17", b"[::1]:5000/a/b_c:v1", b"ghcr.io/a@sha256:" + b"0" * 64]
    layers = [layer(tarfile.PAX_FORMAT), layer(tarfile.GNU_FORMAT)]
    seeds["layer"] = [*layers, gzip.compress(layers[0])]
    for target, inputs in seeds.items():
        corpus = ROOT / "fuzz/corpus" / target
        corpus.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(inputs):
            (corpus / f"seed-{number}").write_bytes(seed)


if __name__ == "__main__":
    main()
