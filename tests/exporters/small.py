"""Every suite network, shrunk through its own config."""

BERT = {"layers": 2, "width": 32, "heads": 2, "vocabulary": 100, "sequence_length": 12}
TRANSFORMER_XL = {
    "layers": 1,
    "width": 64,
    "heads": 2,
    "sequence_length": 6,
    "memory_length": 10,
    "max_distance": 8,
    "group_ends": (20, 40, 70, 100),
}
SMALL = {
    "resnet50": {"blocks": (1, 1, 1, 1), "width": 8, "image_size": 64, "classes": 10},
    "ssd300": {"blocks": (1, 1, 1), "width": 4, "classes": 9},
    "bert_base": BERT,
    "bert_large": BERT,
    "gnmt": {"width": 32, "vocabulary": 100, "sequence_length": 7, "decode_steps": 6},
    "ncf": {"users": 50, "items": 40, "factors": 8, "layers": (16, 8)},
    "dlrm": {"bottom": (32, 16), "top": (32, 16), "max_table_rows": 50},
    "transformer_xl_base": TRANSFORMER_XL,
    "transformer_xl_large": TRANSFORMER_XL,
    "tacotron2": {
        "width": 16,
        "decoder_width": 32,
        "prenet_width": 8,
        "attention_width": 8,
        "location_filters": 4,
        "sequence_length": 7,
        "decode_steps": 6,
    },
    "waveglow": {"width": 16, "layers": 2, "flow_channels": (4, 6, 8), "sequence_length": 4},
    "gpt2": {
        "layers": 2,
        "width": 32,
        "heads": 2,
        "vocabulary": 100,
        "sequence_length": 7,
        "decode_steps": 6,
    },
}
# Shrunken, bert_large is bert_base. Transformer-XL Large has every part that Base has.
FAMILIES = [name for name in SMALL if name not in ("bert_large", "transformer_xl_base")]
