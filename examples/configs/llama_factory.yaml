model_name_or_path: Qwen/Qwen2.5-7B-Instruct
stage: sft
do_train: true
finetuning_type: lora
use_dora: true
lora_target: q_proj,v_proj,down_proj

dataset: my_data
template: qwen
cutoff_len: 1024
output_dir: saves/qwen-dora

per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 1.0e-4
num_train_epochs: 3.0
bf16: true
