# A byte-level Llama on 8 devices: 2 data replicas x 2 pipeline stages x 2 tensor shards.
# In two processes, a stage in each: autopar launch --nproc 2 --devices-per-proc 4 -m autopar train llama_3d
# Another schedule: autopar train llama_3d parallel.pp_config.schedule_mode=ZBH1

model:
  name: llama
  vocab_size: 256
  hidden_size: 64
  intermediate_size: 192
  num_hidden_layers: 4
  num_attention_heads: 4
  num_key_value_heads: 2

data:
  batch_size: 16
  seq_len: 32

optimizer:
  name: adamw
  learning_rate: 3e-3
  warmup_steps: 5
  weight_decay: 0.01
  clip_norm: 1.0

# The first dim crosses the slowest links, and a pipeline sends least.
mesh: {pp: 2, dp: -1, mp: 2}

parallel:
  dp_config: {sharding_level: 1}
  mp_config: {parallelize_plan: expert}
  pp_config: {split_spec: layers, schedule_mode: 1F1B}
  accumulate_steps: 4

steps: 10
log_every: 1
eval_batches: 1
