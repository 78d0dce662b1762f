from ..nn.packer import ExecutorPipeline

__all__ = ["ExecutorPipeline"]
