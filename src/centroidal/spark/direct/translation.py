"""Translating a physical plan of filters and projections over one Parquet scan."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from centroidal.spark import compat
from centroidal.spark.catalyst import (
    get_class_name,
    get_expression_id,
    iterate_seq,
    match_array_to_vector,
    match_assembler,
)
from centroidal.spark.compat import JavaObject
from centroidal.spark.direct import UnsupportedScanError
from centroidal.spark.direct.expressions import FUNCTIONS, Call, Constant, Expression, StoredColumn

_MAX_FILE_COUNT = 10_000  # the driver reads every footer
_PARQUET_FORMAT_CLASS = "org.apache.spark.sql.execution.datasources.parquet.ParquetFileFormat"
_DELTA_FORMAT_CLASS = "org.apache.spark.sql.delta.DeltaParquetFileFormat"
# Session settings that change which values a scan returns.
_UNSUPPORTED_SETTINGS = (
    "spark.sql.files.ignoreCorruptFiles",
    "spark.sql.files.ignoreMissingFiles",
    "spark.sql.parquet.int96TimestampConversion",
)
_SUPPORTED_READ_OPTIONS = {
    *("path", "paths", "mergeschema", "basepath", "serialization.format"),
    *("parquet.page.verify-checksum.enabled", "versionasof", "timestampasof"),
}
# By Catalyst's type name. A string with a collation has another name.
_SCALAR_TYPES = {
    "boolean": pa.bool_(),
    "tinyint": pa.int8(),
    "smallint": pa.int16(),
    "int": pa.int32(),
    "bigint": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us", "UTC"),
    "timestamp_ntz": pa.timestamp("us"),
}
# A cast from one of these to a later one cannot fail, and rounds as Arrow's does.
_NUMERIC_TYPE_ORDER = ["boolean", "tinyint", "smallint", "int", "bigint", "float", "double"]
_TRANSPARENT_NODES = ("Alias", "UnwrapUDT", "KnownNotNull")
_FLOAT_ARITHMETIC = ("Add", "Subtract", "Multiply")  # on integers, Spark checks for overflow


@dataclass(frozen=True)
class ScanQuery:
    """The rows of a DataFrame: `outputs`, on those rows of the files that satisfy `conditions`."""

    file_uris: list[str]  # after partition pruning
    stored_schema: StructType
    conditions: list[Expression]
    outputs: dict[str, Expression]


def translate_plan(frame: DataFrame) -> ScanQuery:
    """Return the query of `frame`. A cache, a join or a limit is a node that is not supported."""
    spark = frame.sparkSession
    for key in _UNSUPPORTED_SETTINGS:
        if str(spark.conf.get(key)).strip().lower() == "true":
            raise UnsupportedScanError(f"{key} is set")
    plan = scan = compat.get_physical_plan(frame)
    operators = []
    while (class_name := get_class_name(scan)) in ("ProjectExec", "FilterExec"):
        operators.append((class_name, scan))
        scan = scan.child()
    if class_name != "FileSourceScanExec" or not plan.subqueriesAll().isEmpty():
        raise UnsupportedScanError(f"the plan has {class_name} or a subquery")
    _validate_relation(scan.relation())
    stored_schema = StructType.fromJson(compat.parse_json(scan.requiredSchema()))
    if "parquet.field.id" in stored_schema.json():  # Spark may match columns by id instead of name
        raise UnsupportedScanError("the schema has field ids")
    # Partition and metadata columns follow the stored ones, and remain unbound.
    columns: dict[int, Expression] = {
        get_expression_id(attribute): StoredColumn(name)
        for name, attribute in zip(stored_schema.names, iterate_seq(scan.output()), strict=False)
    }
    conditions: list[Expression] = []
    for class_name, operator in reversed(operators):
        translator = _ExpressionTranslator(spark, columns)
        if class_name == "FilterExec":
            conditions += _split_conjunction(translator.translate(operator.condition()))
        else:
            columns = {
                get_expression_id(expression): translator.translate(expression)
                for expression in iterate_seq(operator.projectList())
            }
    outputs = map(_ExpressionTranslator(spark, columns).translate, iterate_seq(plan.output()))
    named_outputs = dict(zip(frame.columns, outputs, strict=True))
    return ScanQuery(_list_file_uris(scan), stored_schema, conditions, named_outputs)


def _validate_relation(relation: JavaObject) -> None:
    file_format = relation.fileFormat()
    format_class = file_format.getClass().getName()
    if format_class == _DELTA_FORMAT_CLASS:
        # With deletion vectors, the plan filters on a column that no file stores.
        if file_format.columnMappingMode().name() != "none":
            raise UnsupportedScanError("the Delta table has column mapping")
    elif format_class != _PARQUET_FORMAT_CLASS:
        raise UnsupportedScanError(f"the file format is {format_class}")
    option_names = set(relation.options().keySet().mkString(" ").lower().split())
    if unsupported_names := option_names - _SUPPORTED_READ_OPTIONS:
        raise UnsupportedScanError(f"the read option {min(unsupported_names)} is set")


def _list_file_uris(scan: JavaObject) -> list[str]:
    directories = scan.relation().location().listFiles(scan.partitionFilters(), scan.dataFilters())
    files = (
        file for directory in iterate_seq(directories) for file in iterate_seq(directory.files())
    )
    uris = [file.getPath().toUri().toString() for file in islice(files, _MAX_FILE_COUNT + 1)]
    if not 0 < len(uris) <= _MAX_FILE_COUNT:
        raise UnsupportedScanError(f"the scan has no files, or more than {_MAX_FILE_COUNT:,}")
    return uris


def _split_conjunction(condition: Expression) -> list[Expression]:
    if isinstance(condition, Call) and condition.function_name == "And":
        return [term for argument in condition.arguments for term in _split_conjunction(argument)]
    return [condition]


@dataclass(frozen=True)
class _ExpressionTranslator:
    spark: SparkSession
    columns: Mapping[int, Expression]  # the operator's input, by expression id

    def translate(self, expression: JavaObject) -> Expression:
        node_name = expression.nodeName()
        if node_name == "AttributeReference":
            if column := self.columns.get(get_expression_id(expression)):
                return column
            raise UnsupportedScanError(f"the column {expression.name()} is not stored in the files")
        if node_name in _TRANSPARENT_NODES:
            return self.translate(expression.child())
        if node_name == "Literal":
            return Constant(_convert_literal(expression.value(), _get_scalar_type(expression)))
        if node_name == "Cast":
            return self._translate_cast(expression)
        if node_name in ("In", "InSet"):
            return self._translate_membership(expression, node_name)
        if node_name == "ScalaUDF":
            return self._translate_vector_function(expression)
        if node_name not in FUNCTIONS or (
            node_name in _FLOAT_ARITHMETIC
            and not pa.types.is_floating(_get_scalar_type(expression))
        ):
            raise UnsupportedScanError(f"the plan has the expression {node_name}")
        children = list(iterate_seq(expression.children()))
        if node_name not in ("IsNull", "IsNotNull", "AtLeastNNonNulls"):
            _get_scalar_type(children[0])
        options = (expression.n(),) if node_name == "AtLeastNNonNulls" else ()
        return self._create_call(node_name, children, *options)

    def _create_call(self, name: str, children: list[JavaObject], *options: object) -> Call:
        arguments = tuple(map(self.translate, children))
        constant_count = sum(isinstance(argument, Constant) for argument in arguments)
        # Every call then returns an array, and functions of many columns receive only arrays.
        if constant_count == len(arguments) or (constant_count and options):
            raise UnsupportedScanError(f"{name} has a constant argument")
        return Call(name, arguments, options)

    def _translate_cast(self, cast: JavaObject) -> Expression:
        source, target = (node.dataType().simpleString() for node in (cast.child(), cast))
        if source == target:  # only the nullability differs
            return self.translate(cast.child())
        if (source, target) == ("array<float>", "array<double>"):
            return self._create_call("Cast", [cast.child()], pa.list_(pa.float64()))
        order = _NUMERIC_TYPE_ORDER
        if source in order and target in order[order.index(source) :]:
            return self._create_call("Cast", [cast.child()], _SCALAR_TYPES[target])
        raise UnsupportedScanError(f"the plan casts {source} to {target}")

    def _translate_membership(self, expression: JavaObject, node_name: str) -> Expression:
        operand = expression.children().head()
        dtype = _get_scalar_type(operand)
        if node_name == "InSet":
            values = list(iterate_seq(expression.hset()))
        else:
            items = iterate_seq(expression.list())
            values = [item.value() if item.nodeName() == "Literal" else None for item in items]
        if not values or any(value is None for value in values) or pa.types.is_floating(dtype):
            raise UnsupportedScanError("an IN list has a null, a float or an expression")
        members = pa.array([_convert_literal(value, dtype) for value in values], dtype)
        return self._create_call("In", [operand], members)

    def _translate_vector_function(self, udf: JavaObject) -> Expression:
        if assembler := match_assembler(self.spark, udf):
            return self._create_call("VectorAssembler", *assembler)
        if (array := match_array_to_vector(udf)) is not None:
            # Blocks are packed from an array of doubles as from dense Vectors.
            return self._create_call("Cast", [array], pa.list_(pa.float64()))
        raise UnsupportedScanError("the plan has a UDF")


def _get_scalar_type(expression: JavaObject) -> pa.DataType:
    type_name = expression.dataType().simpleString()
    if type_name not in _SCALAR_TYPES:
        raise UnsupportedScanError(f"the plan computes with the type {type_name}")
    return _SCALAR_TYPES[type_name]


def _convert_literal(value: JavaObject, dtype: pa.DataType) -> pa.Scalar:
    """Convert Catalyst's internal value: a UTF8String, days, microseconds or a number."""
    is_string = value is not None and pa.types.is_string(dtype)
    return pa.scalar(value.toString() if is_string else value, dtype)
