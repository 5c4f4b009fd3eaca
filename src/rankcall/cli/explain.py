"""`rankcall explain`: a code's page."""

import argparse
import difflib
import sys
from collections.abc import Sequence
from importlib import resources

from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal

CODES = [code.value for code in Code]


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="rankcall explain", allow_abbrev=False)
    parser.add_argument("code", nargs="?", help="a finding code; none lists them")
    code = parser.parse_args(argv).code
    if code is None:
        print("\n".join(CODES))
    elif code in CODES:
        sys.stdout.write((resources.files("rankcall.diagnose") / "pages" / f"{code}.md").read_text("utf-8"))
    else:
        near = difflib.get_close_matches(code, CODES, n=1)
        fix = f"Did you mean {near[0]}?" if near else "`rankcall explain` lists the codes."
        raise Refusal(Finding(code=Code.CONFIG_INVALID, summary=f"{code} is not a finding code", fix=fix))
    return 0
