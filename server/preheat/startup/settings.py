"""Every setting, declared once. Each is a flag, a PREHEAT_* variable and a line of a TOML file, in that rank."""

import json
import re
import tomllib
from collections.abc import Callable, Collection
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import platformdirs
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from preheat.billing.prices import PRESETS, Prices
from preheat.errors import SettingsError
from preheat.files import read_text_file
from preheat.sizes import UNIT_HINT
from preheat_model.gguf.names import split_tag

if TYPE_CHECKING:
    from preheat.billing.database import Database


def _parse_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"is not valid JSON ({error})") from None


def _refuse_empty(path: Any) -> Any:
    """An unset shell variable leaves an empty path, which would mean the current folder."""
    if path == "":
        raise ValueError("is empty")
    return path


def _refuse_fraction_of_a_byte(size: Any) -> Any:
    """Rounded down, 0.5 would turn a tier off."""
    if re.fullmatch(r"\s*0*\.0*[1-9]\d*\s*", str(size)):
        raise ValueError(f"{size} is less than a byte. {UNIT_HINT}")
    return size


JsonObject = Annotated[dict[str, Any], NoDecode, BeforeValidator(_parse_json)]
Words = Annotated[
    list[Annotated[str, AfterValidator(lambda origin: origin.rstrip("/"))]],
    NoDecode,
    BeforeValidator(lambda words: words.replace(",", " ").split() if isinstance(words, str) else words),
]
UserPath = Annotated[Path, BeforeValidator(_refuse_empty), AfterValidator(Path.expanduser)]
Size = Annotated[ByteSize, BeforeValidator(_refuse_fraction_of_a_byte)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="PREHEAT_", env_ignore_empty=True, str_strip_whitespace=True)

    model: str = Field("Qwen/Qwen3-0.6B", min_length=1, description="A Hugging Face name, a folder, or a GGUF file.")
    config: UserPath | None = Field(None, description="A TOML file of settings.")

    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on. 0 picks a free one.")
    api_key: str | None = Field(
        None, pattern=r"^[!-~]+$", description="An admin key for the default tenant. See also `preheat keys`."
    )
    generate_api_key: bool = Field(
        False, description="With no --api-key, use the data folder's key. The first start makes and prints it."
    )
    allow_no_key: bool = Field(False, description="Let anyone who can reach the server use it without a key.")
    cors_origins: Words = Field([], description="Web origins that may call the server, with commas between, or *.")
    data_dir: UserPath = Field(
        default_factory=lambda: platformdirs.user_data_path("preheat"),
        description="Where the server keeps what it stores for its users.",
    )
    database_url: str | None = Field(None, description="PostgreSQL for keys, pins and the ledger, instead of SQLite.")
    prices: str = Field("anthropic", description="A TOML file, or a preset: anthropic, openai or deepseek.")
    max_queue: int = Field(1024, ge=1, description="The most requests, queued or running. More get a 429.")
    keep_alive_seconds: float = Field(5, ge=0.001, description="How long a stream may be silent before a keep-alive.")
    stall_seconds: float = Field(60, gt=0, description="How long a client may read nothing before it is dropped.")
    no_request_log: bool = Field(False, description="Do not log a line for each request.")
    drain_seconds: float = Field(60, ge=0, description="How long running requests get to finish after SIGTERM.")

    revision: str | None = Field(None, description="The model's branch, tag or commit on the hub.")
    model_name: str | None = Field(None, description="The name that replies carry. By default, MODEL's.")
    chat_template: UserPath | None = Field(None, description="A Jinja file to use instead of the model's template.")
    template_kwargs: JsonObject = Field(
        {}, description='Default template variables as JSON, such as {"enable_thinking": false}.'
    )
    rope_scaling: JsonObject = Field(
        {}, description='RoPE scaling as JSON, such as {"rope_type": "yarn", "factor": 4}.'
    )
    max_context: int | None = Field(
        None, ge=2, description="The most tokens of prompt and reply. By default, the model's."
    )

    device: str = Field("auto", description="auto, cpu, cuda, cuda:1, mps, or another torch device.")
    threads: int | None = Field(None, ge=1, le=1024, description="CPU threads. By default, one for each usable core.")
    quantize: Literal["int8", "int4"] | None = Field(
        None, description="Rounds the weights at load, for speed and memory. Smaller stored ones stay as they are."
    )
    quantize_kv: Literal["int8"] | None = Field(
        None, description="Rounds the KV, so that every tier of the cache holds nearly twice the tokens."
    )
    cache_device: Size | None = Field(None, description="The size of the KV cache on the device, such as 4GiB.")
    cache_ram: Size | None = Field(None, description="The size of the cache in main memory, under a GPU.")
    cache_disk: Size | None = Field(None, description="The size of the cache in the data folder. 0 turns it off.")
    cache_write_rate: ByteSize = Field(  # type: ignore[assignment]
        "10MiB", gt=0, description="The most that the cache writes to disk in a second, on average."
    )
    cache_days: float = Field(7, gt=0, le=36_500, description="Days after which an unused, unpinned entry expires.")
    min_cache_tokens: int = Field(0, ge=0, description="Shorter prefixes are neither reused nor pinned.")
    no_preheat: bool = Field(False, description="Do not use idle time to prepare for a conversation's next turn.")
    draft_model: str | None = Field(
        None,
        min_length=1,
        description="A small model with MODEL's tokenizer, which guesses ahead. It is named like MODEL.",
    )
    no_speculation: bool = Field(False, description="Do not guess ahead. The output is the same, only slower.")
    plain_torch: bool = Field(False, description="Use the slow reference back end instead of the tuned kernels.")
    no_dependent_launch: bool = Field(False, description="Start no GPU kernel before the one ahead of it has ended.")
    random_weights: bool = Field(False, description="Make up the weights instead of loading them, for benchmarks.")

    def database(self) -> "Database":
        from preheat.billing.database import Database  # SQLAlchemy is slow to import.

        return Database(self.data_dir, self.database_url)

    def existing_database(self) -> "Database":
        if not self.database_url:
            self.require_data_dir()
        return self.database()

    def require_data_dir(self) -> None:
        """Refuse a folder that does not exist, where a command that reads or erases would otherwise report success."""
        if not self.data_dir.is_dir():
            raise SettingsError(f"There is no data folder {self.data_dir}. Give the server's --data-dir or --config.")

    def read_prices(self) -> Prices:
        file = Path(self.prices).expanduser()
        if self.prices.lower() in PRESETS:
            return PRESETS[self.prices.lower()]
        if not file.exists():
            raise SettingsError(f"--prices: {file} is neither a file nor one of {', '.join(PRESETS)}.")
        return Prices.parse(read_toml(file, parse_float=Decimal), str(file))


def load_settings(flags: dict[str, Any]) -> Settings:
    from_environment = EnvSettingsSource(Settings)()
    file = flags.get("config") or from_environment.get("config")
    overrides = from_environment | flags
    from_file = _read_config(Path(file).expanduser(), overridden=overrides.keys()) if file else {}
    try:
        return Settings(**from_file | overrides)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if name in flags:
            where = flag_of(name)
        else:
            if name in from_environment:
                where = f"PREHEAT_{name.upper()}"
            else:
                where = f"{name} in {file}"
        if problem["type"] == "extra_forbidden":
            reason = "there is no such setting"
        else:
            reason = problem["msg"]
        raise SettingsError(f"{where}: {reason.removeprefix('Value error, ')}.") from None


def _read_config(file: Path, overridden: Collection[str]) -> dict[str, Any]:
    """Its paths are relative to the file, so that it means the same from any folder."""
    fields = {name: value for name, value in read_toml(file).items() if name not in overridden}
    for name, value in fields.items():
        if not isinstance(value, str) or not (text := value.strip()):
            continue
        path = file.absolute().parent / Path(text).expanduser()
        if name == "data_dir":
            _refuse_to_abandon(Path(text), path, file)
        if _names_a_path(name, text, path):
            fields[name] = str(path)
    return fields


def _names_a_path(name: str, text: str, path: Path) -> bool:
    if name in ("model", "draft_model"):
        location, _ = split_tag(str(path))
        return text.startswith(".") or Path(location).exists()  # Anything else is a name on the hub.
    if name == "prices":
        return text.lower() not in PRESETS
    field = Settings.model_fields.get(name)
    return field is not None and (field.annotation is Path or UserPath in get_args(field.annotation))


def _refuse_to_abandon(here: Path, beside_file: Path, file: Path) -> None:
    """Release 0.1.0 looked in the current folder. Passing over its database would start a server with no keys."""
    if (here / "preheat.sqlite").exists() and not beside_file.exists():
        raise SettingsError(
            f"data_dir in {file} means {beside_file}, which does not exist, while {here.absolute()} holds a database. "
            "Move that folder there, or write the full path of the one you want."
        )


def flag_of(name: str) -> str:
    if name == "model":
        return "MODEL"
    return "--" + name.replace("_", "-")


def read_toml(file: Path, parse_float: Callable[[str], Any] = float) -> dict[str, Any]:
    text = read_text_file(file)
    try:
        fields = tomllib.loads(text, parse_float=parse_float)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1]
        name = re.match(r"\s*([\w-]+)\s*[=:]", line)  # Only the name is quoted, since the value may be a secret.
        hint = " Put a Windows path between single quotes." if "\\" in line else ""
        raise SettingsError(f"{f'{name[1]} in ' if name else ''}{file} is not valid TOML: {error}.{hint}") from None
    return {name.lower().replace("-", "_"): value for name, value in fields.items()}
