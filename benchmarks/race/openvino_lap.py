"""One lap of OpenVINO GenAI, in its own environment. The work comes in as JSON, and the lap goes out so.

It has no server, and one of our making might slow it. So it is timed from token ids to token ids, which favours it.
"""

import argparse
import json
import sys
import time
from collections import deque
from itertools import count

import openvino
import openvino_genai as genai

CACHE_GIGABYTES = 2  # all of a race's tokens fit, so it never has to grow the cache


class Driver:
    def __init__(self, pipeline):
        self._pipeline = pipeline
        self._numbers = count()

    def lap(self, jobs, clients):
        prompts = [self._prompt(job) for job in jobs]
        configs = [genai.GenerationConfig(max_new_tokens=job["max_tokens"], ignore_eos=True) for job in jobs]
        began = time.perf_counter()
        handles = self._generate(deque(zip(prompts, configs, strict=True)), clients)
        return {
            "seconds": time.perf_counter() - began,
            "tokens_in": [prompt.get_size() for prompt in prompts],
            "tokens_out": [len(handle.read_all()[0].generated_ids) for handle in handles],
        }

    def _prompt(self, job):
        tokenizer = self._pipeline.get_tokenizer()
        text = tokenizer.apply_chat_template(job["messages"], add_generation_prompt=True)
        ids = tokenizer.encode(text, add_special_tokens=False).input_ids
        return openvino.Tensor(ids.data.copy())  # the tokenizer may write to its own again

    def _generate(self, waiting, clients):
        """A request starts as soon as another has ended."""
        handles = []
        while waiting or self._pipeline.has_non_finished_requests():
            running = sum(handle.get_status() == genai.GenerationStatus.RUNNING for handle in handles)
            for _ in range(min(clients - running, len(waiting))):
                handles.append(self._pipeline.add_request(next(self._numbers), *waiting.popleft()))
            self._pipeline.step()
        return handles


def open_pipeline(args):
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = CACHE_GIGABYTES
    scheduler.max_num_batched_tokens = args.step_tokens
    scheduler.enable_prefix_caching = args.prefix_caching
    properties = dict(setting.split("=") for setting in args.property)
    return genai.ContinuousBatchingPipeline(args.model, scheduler, "CPU", properties)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--step-tokens", type=int, required=True)
    parser.add_argument("--prefix-caching", action="store_true")
    parser.add_argument("--property", action="append", default=[], metavar="NAME=VALUE")
    driver = Driver(open_pipeline(parser.parse_args()))
    work = json.load(sys.stdin)
    driver.lap(work["warm_up"], work["clients"])
    json.dump(driver.lap(work["jobs"], work["clients"]), sys.stdout)


if __name__ == "__main__":
    main()
