base_model: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: my-data.jsonl
    type: chat_template
output_dir: ./out

adapter: qlora
load_in_4bit: true
peft_use_dora: true
lora_r: 32
lora_alpha: 16
lora_dropout: 0.05
lora_target_linear: true

sequence_len: 4096
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
gradient_checkpointing: true
bf16: auto
flash_attention: true

optimizer: paged_adamw_8bit
learning_rate: 2e-4
num_epochs: 1
