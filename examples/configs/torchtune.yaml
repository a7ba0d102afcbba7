output_dir: ./out

model:
  _component_: torchtune.models.llama3_2.lora_llama3_2_1b
  lora_attn_modules: [q_proj, v_proj, output_proj]
  apply_lora_to_mlp: true
  lora_rank: 64
  lora_alpha: 128
  use_dora: true

tokenizer:
  _component_: torchtune.models.llama3.llama3_tokenizer
  path: ./weights/original/tokenizer.model
  max_seq_len: 512

checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: ./weights
  output_dir: ${output_dir}

optimizer:
  _component_: torch.optim.AdamW
  lr: 3e-4
loss:
  _component_: torchtune.modules.loss.CEWithChunkedOutputLoss

batch_size: 4
gradient_accumulation_steps: 2
dtype: bf16
enable_activation_checkpointing: false
