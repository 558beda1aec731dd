from wvit.methods.method import Method
from wvit.train.finetune import Head


class ScaledHead(Head):
    kind: str = "evidential"
    penalty: float
    kl_weight: float = 0.5
    labels: float = 0

    def loss(self, outputs, targets, progress):
        return -self.penalty * (targets * outputs.log_softmax(1)).sum(1).mean()


class Scaled(Method):
    name = "scaled"
    rate: float = 2
    pass_count: int = 3

    def head(self):
        return ScaledHead(penalty=self.rate)
