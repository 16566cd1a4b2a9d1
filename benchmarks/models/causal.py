"""Every causal language model of transformers, from its own configuration made small."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY, EXPERTS = 211, 6  # no other size comes out as one of these
LARGEST = 30_000_000  # parameters. A model with more has a size that is not listed here

SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    EXPERTS: "num_experts num_local_experts n_routed_experts moe_num_experts",
    160: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff d_ff "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size feed_forward_size",
    64: "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size max_position_embeddings n_positions embedding_dim mamba_d_ssm",
    48: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size",
    24: "q_lora_rank kv_lora_rank",
    16: "head_dim v_head_dim kv_channels global_head_dim hidden_size_per_layer_input d_head "
    "mamba_d_head mamba_head_dim qk_head_dim linear_key_head_dim linear_value_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size mamba_n_heads",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k num_experts_per_token",
    1: "n_group topk_group n_groups first_k_dense_replace n_shared_experts num_codebooks",
    0: "pad_token_id bos_token_id eos_token_id decoder_start_token_id zero_expert_num "
    "num_kv_shared_layers",
}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"
DEPTH = 4
UNSET = (
    "num_experts n_routed_experts num_experts_per_tok n_shared_experts num_key_value_heads head_dim"
)


def shrink(settings):
    """Return a configuration's dict with small sizes."""
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split()}
    depth = next((settings[key] for key in DEPTHS.split() if settings.get(key)), None)
    small = {}
    for key, value in settings.items():
        if key == "per_layer_config":
            small[key] = None
        elif isinstance(value, dict):
            small[key] = shrink(value) if all(isinstance(x, str) for x in value) else value
        elif isinstance(value, list) and len(value) == depth:
            kinds = [x for i, x in enumerate(value) if x not in value[:i]]  # one layer of each
            small[key] = [sizes.get(key, x) for x in (kinds * DEPTH)[:DEPTH]]
        elif type(value) is int:
            small[key] = DEPTH if key in DEPTHS.split() else sizes.get(key, value)
        else:
            small[key] = sizes[key] if value is None and key in UNSET.split() else value
    if "kv_lora_rank" in small:  # latent attention has no groups
        small["num_key_value_heads"] = 4
        small |= {"head_dim": 8} if "head_dim" in small else {}
    return small | ({"is_decoder": True} if "is_decoder" in small else {})


def build_small(kind, usual):
    config = type(usual).from_dict(shrink(usual.to_dict()))
    options = {"experts_implementation": "eager", "attn_implementation": "eager"}
    with torch.device("meta"):
        size = sum(x.numel() for x in kind._from_config(config, **options).parameters())
    if size > LARGEST:
        raise MemoryError(f"it still has {size:,} parameters")
    return kind._from_config(config, **options).eval()


def list_models():
    """Yield each name, with what builds its model, its inputs, and the sizes of its outputs."""
    transformers.logging.set_verbosity(50)
    for name, kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():

        def build(name=name, kind=kind):
            kind = getattr(transformers, kind)
            usual = (kind.config_class or transformers.CONFIG_MAPPING[name])()
            try:
                return build_small(kind, usual)
            except Exception:  # its sizes depend on each other in some way of its own
                with torch.device("meta"):
                    return kind._from_config(usual)

        def run(model):
            return model(input_ids=torch.randint(1, VOCABULARY, (3, 13)), use_cache=False)

        yield name, build, run, (VOCABULARY,), (EXPERTS,)
