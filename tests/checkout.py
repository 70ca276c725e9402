"""Where the files of this repository are."""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
FIXTURES = CHECKOUT / "tests/fixtures"
