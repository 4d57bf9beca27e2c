"""One prompt, one answer."""

from realsys.clients.messages import LLMRequest
from realsys.data.dataset import Row
from realsys.rollout.episode import Episode, Sample, WorkflowEngine


class SingleTurn:
    async def arun_episode(self, engine: WorkflowEngine, data: Row) -> Episode:
        prompt, images = engine.prompt_ids(data), engine.images(data)
        answer = await engine.agenerate(LLMRequest(input_ids=prompt, gconfig=engine.gconfig, image_data=images or None))
        if not (ids := answer.output_tokens):
            raise ValueError(f"the prompt's {len(prompt)} tokens fill the context")
        return Episode([Sample.from_response(answer, engine.tokenizer.decode(ids, skip_special_tokens=True))])
