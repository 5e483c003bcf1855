"""Every setting, declared once. Each is a flag, a PREHEAT_* variable and a line of a TOML file, in that rank."""

import json
import re
import tomllib
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import platformdirs
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from preheat.billing.prices import PRESETS, Prices
from preheat.errors import SettingsError
from preheat.files import read_text_file

if TYPE_CHECKING:
    from preheat.billing.database import Database


def _parse_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"is not valid JSON ({error})") from None


JsonObject = Annotated[dict[str, Any], NoDecode, BeforeValidator(_parse_json)]
Words = Annotated[
    list[Annotated[str, AfterValidator(lambda origin: origin.rstrip("/"))]],
    NoDecode,
    BeforeValidator(lambda words: words.replace(",", " ").split() if isinstance(words, str) else words),
]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="PREHEAT_", env_ignore_empty=True, str_strip_whitespace=True)

    model: str = Field("Qwen/Qwen3-0.6B", min_length=1, description="A Hugging Face name, or a folder.")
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
    quantize: Literal["int8"] | None = Field(None, description="int8 rounds the weights at load, for speed and memory.")
    cache_device: ByteSize | None = Field(None, description="The size of the KV cache on the device, such as 4GiB.")
    cache_ram: ByteSize | None = Field(None, description="The size of the cache in main memory, under a GPU.")
    cache_disk: ByteSize | None = Field(None, description="The size of the cache in the data folder. 0 turns it off.")
    cache_write_rate: ByteSize = Field(  # type: ignore[assignment]
        "10MiB", gt=0, description="The most that the cache writes to disk in a second, on average."
    )
    cache_days: float = Field(7, gt=0, le=36_500, description="Days after which an unused, unpinned entry expires.")
    min_cache_tokens: int = Field(0, ge=0, description="Shorter prefixes are neither reused nor pinned.")
    no_preheat: bool = Field(False, description="Do not use idle time to prepare for a conversation's next turn.")
    no_speculation: bool = Field(False, description="Do not guess ahead. The output is the same, only slower.")
    plain_torch: bool = Field(False, description="Use the slow reference back end instead of the tuned kernels.")
    random_weights: bool = Field(False, description="Make up the weights instead of loading them, for benchmarks.")

    def database(self) -> "Database":
        from preheat.billing.database import Database  # slow to import

        return Database(self.data_dir, self.database_url)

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
    from_file = read_toml(Path(file).expanduser()) if file else {}
    try:
        return Settings(**from_file | from_environment | flags)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if name in flags:
            where = flag_of(name)
        else:
            where = f"PREHEAT_{name.upper()}" if name in from_environment else f"{name} in {file}"
        reason = "there is no such setting" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise SettingsError(f"{where}: {reason.removeprefix('Value error, ')}.") from None


def flag_of(name: str) -> str:
    return "MODEL" if name == "model" else "--" + name.replace("_", "-")


def read_toml(file: Path, parse_float: Callable[[str], Any] = float) -> dict[str, Any]:
    text = read_text_file(file)
    try:
        fields = tomllib.loads(text, parse_float=parse_float)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1]
        name = re.match(r"\s*([\w-]+)\s*[=:]", line)  # the value may be a secret
        hint = " Put a Windows path between single quotes." if "\\" in line else ""
        raise SettingsError(f"{f'{name[1]} in ' if name else ''}{file} is not valid TOML: {error}.{hint}") from None
    return {name.lower().replace("-", "_"): value for name, value in fields.items()}
