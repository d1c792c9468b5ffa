"""The syntax tree of a SQL expression: from Spark's parser, or from sqlglot on Spark Connect."""

from dataclasses import dataclass
from typing import Any

from pyspark.sql import SparkSession
lazy import sqlglot

from centroidal.errors import InputError
from centroidal.spark.compat import get_sql_parser
from centroidal.spark.session import is_connect

COLUMN = "<column>"
STRING_LITERAL = "<string>"

# Spark's names for the sqlglot nodes whose names differ.
_SPARK_NAMES = {
    "gt": "greaterthan",
    "gte": "greaterthanorequal",
    "lt": "lessthan",
    "lte": "lessthanorequal",
    "eq": "equalto",
    "neq": "equalto",
    "nullsafeeq": "equalnullsafe",
    "nullsafeneq": "equalnullsafe",
    "dpipe": "concat",
    "pad": "lpad",
}


@dataclass(frozen=True)
class Expression:
    """A node of the tree."""

    kind: str  # COLUMN, STRING_LITERAL, or the lower-case name of an operator or function
    children: tuple[Expression, ...] = ()
    text: str = ""  # the name of a column, or the value of a string
    node: Any = None  # the parser's own node

    def to_sql(self) -> str:
        """Return SQL that is equivalent to this expression."""
        is_sqlglot = type(self.node).__module__.startswith("sqlglot")
        return str(self.node.sql(dialect="spark") if is_sqlglot else self.node.sql())


def parse_expression(spark: SparkSession, sql: str) -> Expression:
    """Parse `sql`. A cast to a string becomes the function `string`."""
    if not is_connect(spark):
        return _convert_spark_node(get_sql_parser(spark).parseExpression(sql))
    try:
        return _convert_sqlglot_node(sqlglot.parse_one(sql, dialect="spark"))
    except sqlglot.errors.SqlglotError as error:
        raise InputError(f"--where: {str(error).splitlines()[0]}") from None


def _convert_spark_node(node: Any) -> Expression:
    kind = node.nodeName().lower()
    if kind == "unresolvedattribute":
        return Expression(COLUMN, text=node.nameParts().last(), node=node)
    if kind in ("literal", "cast") and node.dataType().typeName() == "string":
        if kind == "literal":
            return Expression(STRING_LITERAL, text=str(node.value()), node=node)
        kind = "string"
    elif kind == "unresolvedfunction":
        kind = node.nameParts().last().lower()
    children = node.children()
    converted = (_convert_spark_node(children.apply(index)) for index in range(children.size()))
    return Expression(kind, tuple(converted), node=node)


def _convert_sqlglot_node(node: Any) -> Expression:
    node = node.unnest() if node.key == "paren" else node
    if node.key == "column":
        return Expression(COLUMN, text=node.name, node=node)
    if node.is_string or node.key == "rawstring":
        return Expression(STRING_LITERAL, text=node.name, node=node)
    if node.key in ("cast", "trycast") and node.to.is_type("text"):
        kind = "string"
    else:
        kind = node.name.lower() if node.key == "anonymous" else node.key
    children = tuple(map(_convert_sqlglot_node, node.iter_expressions()))
    return Expression(_SPARK_NAMES.get(kind, kind), children, node=node)
