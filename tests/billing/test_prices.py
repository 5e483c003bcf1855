"""Price files and settings files, as people save them."""

import pytest

from preheat.billing.prices import PRESETS, Prices, exact_dollars
from preheat.errors import SettingsError
from preheat.startup.settings import load_settings

FILE = "# Our prices – in dollars\ninput = 0.28\ncached = 0.028\noutput = 0.42\n"  # noqa: RUF001
EXPECTED = Prices(280_000, 28_000, 420_000, 350_000, 560_000)


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "prices.toml").write_bytes(text.encode(encoding))
    return load_settings({"prices": str(tmp_path / "prices.toml")}).read_prices()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
def test_files_from_any_editor(tmp_path, encoding, line_break):
    assert read(tmp_path, FILE.replace("\n", line_break), encoding) == EXPECTED
    (tmp_path / "settings.toml").write_bytes(f"Port = 1{line_break}model = 'C:\\é'".encode(encoding))
    settings = load_settings({"config": tmp_path / "settings.toml"})
    assert (settings.port, settings.model) == (1, "C:\\é")


def test_other_spellings_and_presets(tmp_path):
    assert read(tmp_path, 'Input = "$0.28"\nCached-Input = 2.8e-2\nOUTPUT = " 0.42 "') == EXPECTED
    assert read(tmp_path, 'preset = "DeepSeek"\ninput = 0.28') == Prices(280_000, 28_000, 420_000, 280_000, 280_000)
    assert load_settings({"prices": "openai"}).read_prices() == PRESETS["openai"] != Prices()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILE + "ouput = 1", "ouput in .*: there is no such price"),
        (FILE + "cache_read = 0.01", "cache_read in .*: repeats `cached`"),
        ("input = 1", "output in .*: is missing"),
        ("input = -1\noutput = 1", "input in .*: must be a number"),
        ("input = nan\noutput = 1", "input in .*: must be a number"),
        ("input = true\noutput = 1", "input in .*: must be a number"),
        ('input = "1,50"\noutput = 1', "input in .*: must be a number"),
        ("input = 1\noutput = 1,50\n", "output in .* is not valid TOML"),
        ("input = 0.0000001\noutput = 1", "input in .*: may have at most 6 decimal places"),
        ("input = 1\ncached = 2\noutput = 1", "cached in .*: must not be more than input"),
        ('preset = "cheap"', "preset in .*: must be one of"),
        ('preset = "C:\\Users"', "between single quotes"),
    ],
)
def test_a_wrong_file_is_refused_with_its_field_named(tmp_path, text, message):
    with pytest.raises(SettingsError, match=message):
        read(tmp_path, text)


def test_amounts_are_spelled_exactly():
    assert list(map(exact_dollars, [0, 1, 5 * 10**11, 10**19 + 1])) == [
        "0.00",
        "0.000000000001",
        "0.50",
        "10000000.000000000001",
    ]
