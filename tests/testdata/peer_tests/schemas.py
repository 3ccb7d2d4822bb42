"""What `onnx` and onnxruntime say that each operator takes, in any of its versions."""

from collections import defaultdict
from typing import Any

import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as runtime


def listing() -> str:
    """A row for each operator: its name, its most inputs or `any`, and its attributes."""
    versions: dict[str, list[Any]] = defaultdict(list)
    for schema in (*onnx.defs.get_all_schemas_with_history(), *runtime.get_all_operator_schema()):
        versions[f"{schema.domain}.{schema.name}".lstrip(".")].append(schema)
    rows = []
    for name, schemas in sorted(versions.items()):
        is_variadic = any("Variadic" in str(port.option) for one in schemas for port in one.inputs)
        inputs = "any" if is_variadic else max(len(one.inputs) for one in schemas)
        attributes = sorted({attribute for one in schemas for attribute in one.attributes})
        rows.append(f"{name}\t{inputs}\t{' '.join(attributes)}\n")
    return "".join(rows)
