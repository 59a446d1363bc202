"""rlmesh's messages, as classes of Google's `protobuf` package."""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Field = descriptor_pb2.FieldDescriptorProto
PACKAGE = "rlmesh.spaces.v1"

# For each message: its plain fields, and those of its oneof. "*" marks a repeated field.
MESSAGES = {
    "SpaceValue": (["*bytes leaves 1"], []),
    "Bounds": (["bytes low 1", "bytes high 2"], []),
    "BoxSpec": ([], ["bool unbounded 1", "Bounds uniform 2", "Bounds elementwise 3"]),
    "DiscreteSpec": (["int64 n 1"], []),
    "SpaceSpec": (
        ["*int64 shape 1", "int32 dtype 2"],
        ["BoxSpec box 10", "DiscreteSpec discrete 11"],
    ),
}


def _build():
    file = descriptor_pb2.FileDescriptorProto(name="spaces.proto", package=PACKAGE, syntax="proto3")
    for name, (plain, choices) in MESSAGES.items():
        message = file.message_type.add(name=name)
        if choices:
            message.oneof_decl.add(name="kind")
        for text in plain + choices:
            kind, field_name, number = text.lstrip("*").split()
            label = Field.LABEL_REPEATED if text.startswith("*") else Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if kind in MESSAGES:
                field.type, field.type_name = Field.TYPE_MESSAGE, f".{PACKAGE}.{kind}"
            else:
                field.type = getattr(Field, f"TYPE_{kind.upper()}")
            if text in choices:
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return lambda name: message_factory.GetMessageClass(
        pool.FindMessageTypeByName(f"{PACKAGE}.{name}")
    )


SpaceSpec, SpaceValue = map(_build(), ["SpaceSpec", "SpaceValue"])
