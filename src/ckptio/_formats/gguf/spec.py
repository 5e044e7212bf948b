"""The constants of GGUF that reading and writing share."""

from ckptio._core.dtypes import DTYPES

MAGIC = b"GGUF"

ALIGNMENT_KEY = "general.alignment"
DEFAULT_ALIGNMENT = 32
SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS = SPLIT_KEYS = "split.no", "split.count", "split.tensors.count"

# The types of metadata values in the order of their ids, and the `struct` code of each that is a number.
STRUCT_CODES = {
    "uint8": "B",
    "int8": "b",
    "uint16": "H",
    "int16": "h",
    "uint32": "I",
    "int32": "i",
    "float32": "f",
    "bool": "?",
    "string": "",
    "array": "",
    "uint64": "Q",
    "int64": "q",
    "float64": "d",
}
VALUE_TYPES = tuple(STRUCT_CODES)
# A key's entry in `Metadata.types` is its type tags in file order, joined by this: "uint32", "array:string",
# or "array:array:int32:string" for an array that holds an array of int32 and an array of strings.
TAG_SEPARATOR = ":"

TENSOR_TYPE_IDS = {
    "float32": 0,
    "float16": 1,
    "Q4_0": 2,
    "Q4_1": 3,
    "Q5_0": 6,
    "Q5_1": 7,
    "Q8_0": 8,
    "Q8_1": 9,
    "Q2_K": 10,
    "Q3_K": 11,
    "Q4_K": 12,
    "Q5_K": 13,
    "Q6_K": 14,
    "Q8_K": 15,
    "IQ2_XXS": 16,
    "IQ2_XS": 17,
    "IQ3_XXS": 18,
    "IQ1_S": 19,
    "IQ4_NL": 20,
    "IQ3_S": 21,
    "IQ2_S": 22,
    "IQ4_XS": 23,
    "int8": 24,
    "int16": 25,
    "int32": 26,
    "int64": 27,
    "float64": 28,
    "IQ1_M": 29,
    "bfloat16": 30,
    "TQ1_0": 34,
    "TQ2_0": 35,
    "MXFP4": 39,
    "NVFP4": 40,
    "Q1_0": 41,
    "Q2_0": 42,
}
TENSOR_TYPES = {number: DTYPES[name] for name, number in TENSOR_TYPE_IDS.items()}


def is_alignment(value: object) -> bool:
    return type(value) is int and value > 0 and value.bit_count() == 1
