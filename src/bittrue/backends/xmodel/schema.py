"""The part of XIR's protobuf schema that an uncompiled graph needs."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

INDEX_KEY = "bittrue"  # the graph attribute that says where the model's tensors are
INT, FLOAT = 0, 4  # a tensor's `data_type`

# Each field is a number and a type; a star makes it repeated. On the wire, a map is a list of
# keys and values. An `Attribute` holds one of its fields.
_MESSAGES = {
    "Graph": {
        "name": (1, "string"),
        "ops": (5, "*Op"),
        "root": (10, "Subgraph"),
        "attributes": (11, "*Entry"),
    },
    "Op": {
        "name": (1, "string"),
        "type": (2, "string"),
        "attributes": (3, "*Entry"),
        "arguments": (4, "*Argument"),
        "result": (5, "Tensor"),
    },
    "Argument": {"name": (1, "string"), "ops": (2, "*string")},
    "Tensor": {
        "name": (1, "string"),
        "shape": (2, "*uint32"),
        "data_type": (5, "int32"),
        "bits": (6, "int32"),
    },
    "Subgraph": {"name": (1, "string"), "ops": (3, "*string")},
    "Entry": {"key": (1, "string"), "value": (2, "Attribute")},
    "Attribute": {
        "bool": (4, "bool"),
        "int": (5, "int32"),
        "float": (9, "float"),
        "str": (11, "string"),
        "bytes": (12, "Bytes"),
        "ints": (14, "Ints"),
        "floats": (18, "Floats"),
    },
    "Bytes": {"value": (1, "bytes")},
    "Ints": {"value": (1, "*int32")},
    "Floats": {"value": (1, "*float")},
}


def _graph_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="xir.proto", package="xir", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for key, (number, kind) in fields.items():
            field, element = message.field.add(name=key, number=number), kind.lstrip("*")
            field.label = field.LABEL_OPTIONAL if kind == element else field.LABEL_REPEATED
            if element in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".xir.{element}"
            else:
                field.type = getattr(field, f"TYPE_{element.upper()}")
        if name == "Attribute":  # so that a zero or a false is written
            message.oneof_decl.add(name="kind")
            for field in message.field:
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("xir.Graph"))


Graph = _graph_class()


def set_attributes(owner: Any, attributes: dict[str, Any]) -> None:
    for key, value in attributes.items():
        held = owner.attributes.add(key=key).value
        if isinstance(value, list):
            (held.floats if isinstance(value[0], float) else held.ints).value.extend(value)
        elif isinstance(value, bytes):
            held.bytes.value = value
        else:
            setattr(held, type(value).__name__, value)


def attributes_of(owner: Any) -> dict[str, Any]:
    found = {}
    for entry in owner.attributes:
        if kind := entry.value.WhichOneof("kind"):
            value = getattr(entry.value, kind)
            value = getattr(value, "value", value)
            found[entry.key] = list(value) if kind in ("ints", "floats") else value
    return found
