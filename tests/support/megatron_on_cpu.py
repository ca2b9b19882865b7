"""Megatron's own `pretrain` with a tiny GPT. It demands CUDA, so whatever it puts on a GPU is sent to the CPU."""

import contextlib
import functools
import sys
import typing
import warnings
from unittest import mock

import torch
import typing_extensions

typing.override = typing_extensions.override  # all that Megatron 0.21 needs of Python 3.12

with warnings.catch_warnings(action="ignore"):  # of the missing GPU libraries
    from megatron import training
    from megatron.core import mpu, tensor_parallel, utils
    from megatron.core.enums import ModelType
    from megatron.training import argument_utils, arguments, losses

MODEL = """
    --num-layers 4 --hidden-size 16 --num-attention-heads 2 --max-position-embeddings 2048 --hidden-dropout 0
    --attention-dropout 0 --untie-embeddings-and-output-weights --lr 0.01 --lr-decay-style constant --clip-grad 0
    --tokenizer-type NullTokenizer --vocab-size 4000 --no-one-logger --log-interval 1000 --distributed-timeout-minutes 1
"""
WITHOUT_KERNELS = """
    --transformer-impl local --use-cpu-initialization --disable-jit-fuser --no-masked-softmax-fusion --no-rope-fusion
    --no-gradient-accumulation-fusion --no-persist-layer-norm --no-bias-gelu-fusion --no-bias-dropout-fusion
    --no-save-rng --no-load-rng
"""
KEYS = ("tokens", "labels", "loss_mask", "position_ids", "attention_mask", "cu_seqlens", "max_seqlen")


class _ToTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        def moved(value):
            return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return arguments[0]
        options = {name: moved(value) for name, value in (options or {}).items() if name != "pin_memory"}
        return function(*map(moved, arguments), **options)


def pretend_to_have_a_gpu():
    """For the rest of this process."""
    answers = {"is_available": True, "device_count": 1, "current_device": "cpu", "is_current_stream_capturing": False}
    answers |= {"get_device_properties": mock.Mock(major=10), "get_rng_state": torch.get_rng_state()}
    answers |= dict.fromkeys(("set_device", "synchronize", "manual_seed", "_lazy_call", "_lazy_init", "set_rng_state"))
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    for name in ("Stream", "Event", "stream", "current_stream", "nvtx"):
        setattr(torch.cuda, name, mock.MagicMock())
    for name in ("set_jit_fusion_options", "warmup_training_kernels", "report_memory"):
        setattr(training.training, name, mock.Mock())
    tensor_parallel.random._get_cuda_rng_state = torch.cuda.get_rng_state
    tensor_parallel.random._set_cuda_rng_state = mock.Mock()
    training.initialize._compile_dependencies = mock.Mock()  # pip has compiled them
    _ToTheCpu().__enter__()


def pretrain(provider, flags, on_batch):
    """Calls `on_batch(batch, model)` with each micro-batch that this rank has after Megatron's broadcast."""
    pretend_to_have_a_gpu()
    sys.argv[1:] = f"{MODEL} {WITHOUT_KERNELS} {flags}".split()
    args = arguments.parse_and_validate_args()
    data = argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, data_cfg=data)
    training.global_vars.set_run_config(config)
    provider.is_distributed = True  # as pretrain_gpt.py does
    with contextlib.suppress(SystemExit):  # its way to stop early
        training.pretrain(config, provider, ModelType.encoder_or_decoder, functools.partial(_forward, on_batch))


def _forward(on_batch, batches, model):
    args, model_itself = training.get_args(), utils.unwrap_model(model)
    batch = dict.fromkeys(KEYS)
    if model_itself.pre_process or model_itself.post_process:
        tensor_rank = mpu.get_tensor_model_parallel_rank()
        batch = utils.get_batch_on_this_tp_rank(
            batch | next(batches) if tensor_rank == 0 else {},
            has_cu_seqlens=args.dataloader_inter_document_masking,
            dynamic_cp=False,
            create_attention_mask_in_dataloader=args.create_attention_mask_in_dataloader,
            broadcast_src_rank=mpu.get_tensor_model_parallel_src_rank(),
            broadcast_group=mpu.get_tensor_model_parallel_group(),
            cp_size=1,
            tp_rank=tensor_rank,
            micro_batch_size=args.micro_batch_size if model.training else args.eval_micro_batch_size,
            seq_length=args.seq_length,
            mtp_on_this_rank=False,
            pipeline_model_parallel_size=args.pipeline_model_parallel_size,
            is_pipeline_first_stage=model_itself.pre_process,
            is_pipeline_last_stage=model_itself.post_process,
        )
        on_batch(batch, model_itself)
    output = model(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"])
    return output, functools.partial(losses.language_model_loss, batch["loss_mask"])
