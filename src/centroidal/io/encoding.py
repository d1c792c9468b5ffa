"""Text encodings: their names in Python and in Java, and decoding the start of a file."""

import codecs

from pyspark.sql import SparkSession

from centroidal.errors import InputError
from centroidal.io.errors import ENCODING_ADVICE
from centroidal.io.listing import InputFile
from centroidal.spark.compat import get_java_class
from centroidal.spark.session import is_connect

_SPARK_CHARSETS = ("US-ASCII", "ISO-8859-1", "UTF-8", "UTF-16BE", "UTF-16LE", "UTF-16", "UTF-32")


def get_codec_name(encoding: str | None) -> str:
    """Return Python's canonical name for `encoding`, which defaults to UTF-8."""
    try:
        "a".encode(encoding or "utf-8")  # lookup alone also finds codecs such as hex
        return codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")
    except LookupError:
        raise InputError(f"--encoding {encoding} is unknown. Try windows-1252 or utf-16.") from None


def is_ascii_compatible(encoding: str | None) -> bool:
    """Return whether `encoding` stores ASCII characters, including line breaks, as single bytes."""
    return "a\n".encode(get_codec_name(encoding)) == b"a\n"


def decode_prefix(file: InputFile, data: bytes, encoding: str | None, is_complete: bool) -> str:
    """Decode the first bytes of `file`, without a byte order mark.

    Unless `is_complete`, `data` may end inside a character.
    """
    codec = get_codec_name(encoding)
    decoding_error = InputError(f"{file} is not {codec.upper()} text. {ENCODING_ADVICE}")
    try:
        text = codecs.getincrementaldecoder(codec)().decode(data, is_complete)
    except UnicodeError:
        raise decoding_error from None
    if "\0" in text[:4]:
        raise decoding_error
    return text.removeprefix("\ufeff")


def get_java_charset(spark: SparkSession, encoding: str | None) -> str:
    """Return Java's name for `encoding`, and enable it in the session if Spark 4 restricts it."""
    codec = get_codec_name(encoding)
    if codec == "utf-8":
        return "UTF-8"
    if is_connect(spark):  # the server validates the name
        spark.conf.set("spark.sql.legacy.javaCharsets", "true")
        return str(encoding)
    charset_class = get_java_class(spark, "java.nio.charset.Charset")
    for name in (codec, "".join(codec.rsplit("-", 1)), codec.replace("_", "-"), encoding):
        if charset_class.isSupported(name):
            charset = str(charset_class.forName(name).name())
            if charset not in _SPARK_CHARSETS:
                spark.conf.set("spark.sql.legacy.javaCharsets", "true")
            return charset
    raise InputError(f"Java does not support --encoding {encoding}. Save the file as UTF-8.")
