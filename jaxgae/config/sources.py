"""From a file, a dict and overrides to settings that are not yet checked."""

import ast
import contextlib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from jaxgae.config.fields import DISCOUNT_KEYS, Section
from jaxgae.core.errors import ConfigError, nearest

ConfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Section
Override: TypeAlias = str | Mapping[str, Any]
Checked = TypeVar("Checked", bound=Section)

_SECTIONS = "env", "time", "learner", "network", "eval"
MAX_CONFIG_BYTES = 1 << 20
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the shipped configs inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

_NUMBER = r"(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?"
# What may not have been meant as text, such as 0,5 or 1/3 or [1, 2 or no
_UNCLEAR = re.compile(
    rf"""
    [-+]?{_NUMBER} ( \s*% | \s*/\s*{_NUMBER} | , | ( [\s,;*^]+ [-+]?{_NUMBER} )+ )
    | [\[({{] ( .*[\])}}] ( \s*\*\s*\d+ | ,.* )? | [^\])}}]* )
    | ['"\u2018\u201c\u201e] .*
    | yes | no | on | off | none | nil | 0\d+ | (true|false) \s*,.*
    | (np|jnp|math)\.\w+ | [\w.]+\(.*\)
    """,
    re.VERBOSE | re.IGNORECASE,
)


def with_values(source: ConfigSource, values: Mapping[str, Any]) -> dict[str, Any]:
    """Read settings, and give Python values to some dotted keys."""
    return read_settings(source, [values])


def with_defaults(source: ConfigSource, values: Mapping[str, Any]) -> dict[str, Any]:
    """Read settings, and give values to those of some dotted keys that they leave out."""
    data = read_settings(source)
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        if ((data.get(section) or {}) if section else data).get(name) is None:
            _assign(data, key, value)
    return data


def updated(config: Checked, values: Mapping[str, Any]) -> Checked:
    """Give values to dotted keys without checking anything again, as they are our own."""
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        change = {name: value}
        if section:
            change = {section: getattr(config, section).model_copy(update=change)}
        config = config.model_copy(update=change)
    return config


def is_given(config: Section, key: str) -> bool:
    section, _, name = key.rpartition(".")
    return name in (getattr(config, section) if section else config).model_fields_set


def read_settings(source: ConfigSource, overrides: Iterable[Override] = ()) -> dict[str, Any]:
    """Return only what was written, as yet without defaults or checks."""
    if isinstance(source, Section | Mapping):
        data = _nested(_plain(source))
    elif isinstance(source, str | os.PathLike):
        data = _nested(_read(_locate(source)))
    else:
        is_env = callable(source) or hasattr(source, "step")
        raise ConfigError(
            f"config must be a path, a dict or a Config, not {type(source).__name__}"
            + ": if this is the environment, or makes it, pass it as env=" * is_env
        )
    for override in overrides:
        if not isinstance(override, str | Mapping):
            raise ConfigError(f'an override is a dict by key or "key=value", not {override!r}')
        pairs = (
            [parse_override(override)] if isinstance(override, str) else dotted(override).items()
        )
        for key, value in pairs:
            _assign(data, key, value)
    return data


def dotted(values: Mapping[str, Any]) -> dict[str, Any]:
    """Name each key of a section by its path, so that giving one keeps the section's others."""
    found: dict[str, Any] = {}
    for key, value in _plain(values).items():
        if not isinstance(key, str):
            raise ConfigError(f"a config's keys are text, not {key!r}")
        is_section = key in _SECTIONS and isinstance(value, dict)
        found |= {f"{key}.{name}": x for name, x in value.items()} if is_section else {key: value}
    return found


def is_config(name: str) -> bool:
    """Whether a name is meant as a config's, though the file may be missing."""
    shipped = (file.stem for file in _SHIPPED.glob("*.toml"))
    return name.endswith(".toml") or Path(name).is_file() or name in shipped


def parse_override(override: str) -> tuple[str, Any]:
    key, text = _split(override)
    return key, _parse_value(key, text)


def parse_axis(axis: str) -> tuple[str, list[Any]]:
    """Read KEY=A,B,C."""
    key, text = _split(axis)
    return key, [_parse_value(key, part) for part in at_commas(text)]


def at_commas(text: str) -> list[str]:
    """Split a list. A comma inside brackets or quotes belongs to its value."""
    parts, depth = [""], 0
    for token in re.findall(r"'[^']*'|\"[^\"]*\"|.", text):
        depth += (token in ("[", "{", "(")) - (token in ("]", "}", ")"))
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def _plain(data: Mapping[str, Any] | Section) -> dict[str, Any]:
    """Copy the sections as dicts. A user's own objects in `env.kwargs` stay as they are."""
    if isinstance(data, Section):
        data = {key: value for key, value in data if key in data.model_fields_set}
    return {
        key: _plain(value) if type(value) is dict or isinstance(value, Section) else value
        for key, value in data.items()
    }


def _nested(data: dict[str, Any]) -> dict[str, Any]:
    """Move dotted keys into their sections. Deeper down, a dot may be part of a user's name."""
    pairs = []
    for prefix, table in [("", data), *((f"{name}.", data.get(name)) for name in _SECTIONS)]:
        if isinstance(table, dict):
            keys = [key for key in table if isinstance(key, str) and "." in key]
            pairs += [(prefix + key, table.pop(key)) for key in keys]
    for key, value in pairs:
        table, name = _table_of(data, key)
        if name in table:
            raise ConfigError(f"{key} is given twice: by its dotted name, and in its section")
        table[name] = value
    return data


def _locate(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if path.exists() and not path.is_dir():
        return path
    shipped = {file.stem: file for file in _SHIPPED.glob("*.toml")}
    if (name := str(source).removesuffix(".toml")) in shipped:
        return shipped[name]
    raise ConfigError(
        f"{source} is not a config file{nearest(path.stem, shipped)}; "
        f"the shipped configs are {', '.join(sorted(shipped))}"
    )


def _read(path: Path) -> dict[str, Any]:
    if path.suffix.lower() in (".yaml", ".yml"):
        raise ConfigError(f"{path} is YAML, but configs are TOML: `key = value` under `[section]`")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise ConfigError(f"{path} is larger than a config may be (1 MiB)")
        text = re.sub(r"\r\n?", "\n", content.decode(json.detect_encoding(content)))
        return tomllib.loads(text)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}{_syntax_hint(text)}") from None


def _syntax_hint(text: str) -> str:
    if comma := re.search(r"^[^#\n=]*=\s*-?\d+,\d+", text, re.MULTILINE):
        return f". `{comma[0].strip()}` has a comma in a number: write 0.99 and 500_000"
    if re.search(r"^\s*\w+:(\s|$)", text, re.MULTILINE):
        return ". It looks like YAML: write `key = value` under `[section]`"
    if word := re.search(r"^[^#\n=]*=\s*(null|None|True|TRUE|False|FALSE)\b", text, re.MULTILINE):
        return f". For `{word[0].strip()}`, write true or false, or leave the key out to unset it"
    if "\N{NO-BREAK SPACE}" in text:
        return ". It holds a no-break space, as text from a web page can: retype the spaces there"
    return ""


def _split(override: str) -> tuple[str, str]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise ConfigError(f"an override has the form KEY=VALUE, as in time.lam=0.9: got {override}")
    return key, text


def _assign(data: dict[str, Any], key: str, value: Any) -> None:
    table, name = _table_of(data, key)
    if key == f"time.{name}" and name in DISCOUNT_KEYS and value is not None:
        for other in DISCOUNT_KEYS:
            table.pop(other, None)
    table[name] = value


def _table_of(data: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """Return the table that holds a dotted key, which is made if need be, and its last name."""
    *sections, name = key.split(".")
    for section in sections:
        if data.get(section) is None:
            data[section] = {}
        data = data[section]
        if not isinstance(data, dict):
            raise ConfigError(f"cannot set {key}: {section} is a value, not a section")
    return data, name


def _parse_value(key: str, text: str) -> Any:
    """Read a value as TOML or Python spells it. Whatever is left is text."""
    with contextlib.suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    if text.startswith(("[", "(", "{", "'", '"')):
        with contextlib.suppress(SyntaxError, ValueError, TypeError):
            return _literal(ast.parse(text, mode="eval").body, key)
    value = _word(text)
    # Any other key has a type, which refuses the wrong text.
    if isinstance(value, str) and "kwargs" in key.split(".") and _UNCLEAR.fullmatch(text):
        raise ConfigError(
            f"{key}: cannot read {text}. Write true, false, null, a number as 0.5 or 500_000, or a "
            f"list as [1, 2]. Put text in quotes that reach jaxgae, as in '{key}=\"{text}\"'"
        )
    return value


def _literal(node: ast.expr | None, key: str) -> Any:
    """Read as `ast.literal_eval` does, but allow bare words, since a shell strips quotes."""
    match node:
        case ast.List(items) | ast.Tuple(items):
            values = [_literal(item, key) for item in items]
            return tuple(values) if key.startswith("env") and type(node) is ast.Tuple else values
        case ast.Dict(keys, items):
            pairs = zip((_literal(name, "env") for name in keys), items, strict=True)
            return {name: _literal(item, f"{key}.{name}") for name, item in pairs}
        case ast.Constant(str() | int() | float() | None as value):
            return value
        case ast.Name(word):
            return _parse_value(key, word)
        case ast.UnaryOp(ast.USub(), operand):
            return -_literal(operand, key)
    raise ValueError


def _word(text: str) -> Any:
    # In lower case, "none" is a choice of many settings, such as network.memory.
    if text == "None" or text.lower() == "null":
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    number = text.replace("\N{MINUS SIGN}", "-")
    with contextlib.suppress(ValueError):
        # Leading zeros are more often a name's than a number's.
        if not re.fullmatch(r"0[\d_]+", number):
            return int(number) if number.lstrip("+-").isdigit() else float(number)
    return text
