// With no input, prints the schemas that zod writes. Given values for each, prints those that zod refuses.
const { z } = require("zod");
const { z: z3 } = require("zod/v3");
const { zodToJsonSchema } = require("zod-to-json-schema");

const formats = "email uuid guid uuidv7 emoji nanoid cuid cuid2 ulid ksuid xid ipv4 ipv6 cidrv4 base64 e164 hostname hex mac";
const numbers = "int int32 uint32 float32 float64";
const tagged = (lib) => ["a", "b"].map((kind) => lib.object({ kind: lib.literal(kind), size: lib.number().min(0).max(9) }));
const tree = z.object({ get below() { return z.array(tree).max(1); } });

const current = {
  ...Object.fromEntries(`${formats} ${numbers}`.split(" ").map((name) => [name, z[name]()])),
  ...Object.fromEntries(["date", "time", "datetime", "duration"].map((name) => [name, z.iso[name]()])),
  affixes: z.string().lowercase().startsWith("x").includes("."),
  record: z.record(z.string(), z.boolean()),
  enumRecord: z.record(z.enum(["a", "b"]), z.boolean()),
  partialRecord: z.partialRecord(z.enum(["a", "b"]), z.boolean()),
  patternRecord: z.record(z.string().regex(/^(?!_)\w+$/).max(8), z.boolean()),
  uuidRecord: z.record(z.uuid(), z.boolean()),
  tagged: z.discriminatedUnion("kind", tagged(z)),
  tuple: z.tuple([z.string(), z.int()], z.null()),
  template: z.templateLiteral([z.int(), z.enum(["px", "em"])]),
  never: z.object({ a: z.never().optional(), b: z.string().nullish() }),
  intersection: z.intersection(z.object({ a: z.null() }), z.object({ b: z.null() })),
  tree,
};
const older = {
  optional3: z3.object({ a: z3.string().optional().nullable(), b: z3.undefined() }),
  tuple3: z3.tuple([z3.string(), z3.boolean()]),
  record3: z3.record(z3.enum(["a", "b"]), z3.boolean()),
  tagged3: z3.discriminatedUnion("kind", tagged(z3)),
  datetime3: z3.string().datetime({ offset: true }),
};

const values = require("fs").readFileSync(0, "utf8");
if (values) {
  const types = { ...current, ...older };
  const pairs = Object.entries(JSON.parse(values)).flatMap(([name, list]) => list.map((value) => [name, value]));
  console.log(JSON.stringify(pairs.filter(([name, value]) => !types[name].safeParse(value).success)));
} else {
  const written = (types, write) => Object.entries(types).map(([name, type]) => [name, write(type)]);
  const schemas = [...written(current, z.toJSONSchema), ...written(older, zodToJsonSchema)];
  console.log(JSON.stringify(Object.fromEntries(schemas)));
}
