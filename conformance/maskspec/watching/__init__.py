"""Recording a training step, and judging it by the training laws."""
