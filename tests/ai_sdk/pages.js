// Pages that use the real client, driven by one line of JSON for each command.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";

const sdk = await import(process.argv[2]);
const { AbstractChat, DefaultChatTransport, validateUIMessages } = sdk;
const manual = readFileSync(new URL("../../docs/how-to/serve-usechat.md", import.meta.url), "utf8");
const isInterruption = eval(manual.match(/const isInterruption =(.*?)\n\n/s)[1]);

class Page extends AbstractChat {
  seen = { errors: [], finishes: [], toolCalls: [] };
  busy = 0;

  constructor({ api, id, messages, resumes }) {
    super({
      id,
      transport: new DefaultChatTransport({ api }),
      sendAutomaticallyWhen: sdk.lastAssistantMessageIsCompleteWithApprovalResponses,
      state: {
        status: "ready",
        messages,
        pushMessage(message) {
          this.messages = [...this.messages, structuredClone(message)];
        },
        popMessage() {
          this.messages = this.messages.slice(0, -1);
        },
        replaceMessage(index, message) {
          this.messages = this.messages.with(index, structuredClone(message));
        },
        snapshot: structuredClone,
      },
      onToolCall: ({ toolCall }) => void this.seen.toolCalls.push(toolCall),
      onFinish: ({ finishReason }) => this.seen.finishes.push(finishReason ?? null),
      onError: (error) => {
        this.seen.errors.push(error.message);
        if (resumes && isInterruption(error)) {
          this.track(new Promise((wake) => setTimeout(wake, 50)).then(() => this.resume()));
        }
      },
    });
  }

  resume = () => this.isClosed || this.resumeStream();

  track(work) {
    this.busy++;
    work.finally(() => this.busy--);
  }
}

const pages = new Map();
const commands = {
  async open(name, options) {
    const messages = await (await fetch(`${options.api}/${options.id}`)).json();
    pages.set(name, new Page({ ...options, messages }));
  },
  call(name, method, argument) {
    const page = pages.get(name);
    page.track(page[method](argument ?? undefined));
  },
  async validate(name) {
    await validateUIMessages({ messages: pages.get(name).messages });
  },
  look(name) {
    const { status, messages, busy, seen } = pages.get(name);
    return { status, messages, busy, ...seen };
  },
  async close(name) {
    pages.get(name).isClosed = true;
    await pages.get(name).stop();
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const [command, ...args] = JSON.parse(line);
  console.log(JSON.stringify((await commands[command](...args)) ?? null));
}
process.exit();
