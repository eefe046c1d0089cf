// What libraries.py does, through Vercel's AI SDK: `node vercel.cjs URL TASK...`.
const { createOpenAI } = require("@ai-sdk/openai");
const { generateText, streamText, stepCountIs, tool, Output } = require("ai");
const { z } = require("zod");

const model = createOpenAI({ baseURL: `${process.argv[2]}/v1`, apiKey: "none" })("test");
let cities = [];

const get_weather = tool({
  description: "Get the current weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => {
    cities.push(city);
    return "It is snowing, at minus 17 degrees.";
  },
});

const tasks = {
  async tool(send) {
    const prompt = "What is the weather in Oslo? Use the tool, then answer in one sentence.";
    return (await send({ model, prompt, tools: { get_weather }, stopWhen: stepCountIs(2) })).text;
  },
  async typed(send) {
    const prompt = "Rex is a dog who is 3 years old. Give his name and age.";
    const output = Output.object({ schema: z.object({ name: z.string(), age: z.int() }) });
    return (await send({ model, prompt, output })).output;
  },
};

async function main() {
  const outcomes = {};
  for (const name of process.argv.slice(3)) {
    for (const [way, send] of Object.entries({ whole: generateText, streamed: streamText })) {
      cities = [];
      outcomes[`${name}, ${way}`] = await tasks[name](send).then(
        (result) => ({ result, cities }),
        (error) => ({ error: error.stack }),
      );
    }
  }
  console.log(JSON.stringify(outcomes));
}

main();
