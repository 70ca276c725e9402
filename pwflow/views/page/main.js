// Unpacks the runs and the plotting library, which the page holds compressed.

function unpack(template) {
  const text = atob(template.content.textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

async function readRun(template) {
  const run = JSON.parse(await unpack(template));
  // Times are stored in tenths of a millisecond, and each start as its gap from the one before.
  let ticks = 0;
  run.start = run.gap.map((gap) => (ticks += gap) / 1e4);
  for (const name of ["took", "cpu"]) run[name] = run[name].map((value) => value === null ? null : value / 1e4);
  return run;
}

document.querySelectorAll("table.sortable").forEach(makeSortable);
const runs = await Promise.all([...document.querySelectorAll("template.run")].map(readRun));
if (runs[0].rule.length) {
  listAttempts(document.getElementById("attempts"), runs[0]);
  document.head.append(element("script", { textContent: await unpack(document.getElementById("plotly")) }));
  // Two runs share their colours and their scale.
  const labels = [...new Set(runs.flatMap((run) => run.rules))];
  const seconds = Math.max(...runs.map((run) => run.seconds));
  for (const [n, box] of document.querySelectorAll(".charts").entries()) {
    if (runs[n].rule.length) await drawCharts(box, runs[n], labels, seconds);
  }
}
document.body.classList.add("ready");
