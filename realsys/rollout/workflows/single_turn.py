"""One prompt, one answer."""

from realsys.chat.messages import calls_of
from realsys.chat.parser import call_metrics
from realsys.clients.messages import LLMRequest
from realsys.data.dataset import Row
from realsys.rollout.episode import Episode, Sample, WorkflowEngine
from realsys.rollout.replies import opening_of, read_reply


class SingleTurn:
    needs_prompt = True

    async def arun_episode(self, engine: WorkflowEngine, data: Row) -> Episode:
        prompt, images, template = engine.prompt_ids(data), engine.images(data), engine.chat_template
        answer = await engine.agenerate(LLMRequest(input_ids=prompt, gconfig=engine.gconfig, image_data=images or None))
        if not answer.output_tokens:
            raise ValueError(f"the prompt's {len(prompt)} tokens fill the context")
        text = read_reply(template, answer, engine.gconfig).text
        episode = Episode([Sample.from_response(answer, text)])
        if tools := engine.tools(data):  # nothing runs the calls, but a reward may judge them
            parsed = template.parse(text, tools, opening_of(template, prompt), cut_off=answer.stop_reason != "stop")
            episode.metrics |= call_metrics(parsed.calls)
            if calls := calls_of(parsed.message()):
                episode.messages = [{"role": "assistant", "content": text, "tool_calls": calls}]
        return episode
