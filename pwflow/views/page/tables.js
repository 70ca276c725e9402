// Sorting, and the list of attempts. Text from a run only ever goes into text nodes.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function showSeconds(seconds) {
  if (seconds < 1) return `${+(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)}ms`;
  if (seconds < 59.95) return `${+seconds.toFixed(seconds < 10 ? 2 : 1)}s`;
  const [minutes, rest] = [Math.floor(Math.round(seconds) / 60), Math.round(seconds) % 60];
  const two = (number) => String(number).padStart(2, "0");
  return minutes < 60 ? `${minutes}m${two(rest)}s` : `${Math.floor(minutes / 60)}h${two(minutes % 60)}m`;
}

function showSize(bytes) {
  const power = Math.min(5, Math.floor(Math.log2(bytes || 1) / 10));
  return +(bytes / 1024 ** power).toPrecision(3) + "BKMGTP"[power];
}

const showShare = (share) => `${Math.round(share * 100)}%`;
const collator = new Intl.Collator(undefined, { numeric: true });

// Unknown values come last in either direction.
function sortedBy(items, valueOf, direction) {
  const keyed = items.map((item) => [valueOf(item), item]);
  keyed.sort(([a], [b]) => {
    if (a === null || b === null) return (a === null) - (b === null);
    return direction * (typeof a === "string" ? collator.compare(a, b) : a - b);
  });
  return keyed.map(([, item]) => item);
}

// A first click puts the largest number, or the first name, on top.
function onSort(table, sort) {
  const headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, column) => heading.addEventListener("click", () => {
    const was = heading.getAttribute("aria-sort");
    const isDescending = was ? was === "ascending" : heading.classList.contains("n");
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
    sort(column, isDescending ? -1 : 1);
  }));
}

function makeSortable(table) {
  const body = table.tBodies[0];
  const valueOf = (cell) => !cell.matches(".n") ? cell.textContent : "value" in cell.dataset ? +cell.dataset.value : null;
  onSort(table, (column, direction) => {
    body.append(...sortedBy([...body.rows], (row) => valueOf(row.cells[column]), direction));
  });
}

const nameOf = (run, i) => run.task[i] || `(a task of ${run.rules[run.rule[i]]})`;
const lanesOf = (run, i) => [[run.host[i], run.lane[i]], ...run.parts[i] ?? []];
const whereOf = (run, i) => run.hosts[run.host[i]] + (run.parts[i] ? ` and ${run.parts[i].length} more` : "");
const hasFailed = (run, i) => !["ok", "running", "unfinished", "cancelled"].includes(run.cause[i]);
const outcomeOf = (run, i) => run.cause[i] === "exit" ? `exit ${run.status[i]}` : run.cause[i];

function attemptColumns(run) {
  const efficiency = (i) => run.cpu[i] === null || !run.took[i] || run.parts[i] ? null : run.cpu[i] / (run.took[i] * run.cores[i]);
  const of = (name) => (i) => run[name][i];
  return [
    ["Task", (i) => nameOf(run, i)],
    ["Host", (i) => whereOf(run, i)],
    ["Outcome", (i) => outcomeOf(run, i)],
    ["Attempt", of("number"), String],
    ["Began at", of("start"), showSeconds],
    ["Took", of("took"), showSeconds],
    ["Cores", of("all_cores"), String],
    ["CPU efficiency", efficiency, showShare],
    ["Memory asked", of("mem"), showSize],
    ["Peak memory", of("peak_mem"), showSize],
    ["Read", of("read"), showSize],
    ["Written", of("written"), showSize],
    ["Local", of("local"), showShare],
  ].filter(([, valueOf]) => run.rule.some((_, i) => valueOf(i) !== null));
}

function attemptRow(run, columns, i) {
  const cells = columns.map(([, valueOf, show]) => {
    const value = valueOf(i);
    if (value === null) return element("td", { className: "n none" }, "\u2013");
    return element("td", { className: show ? "n" : "" }, show ? show(value) : value);
  });
  cells[0].className = "name";
  cells[2].className = hasFailed(run, i) ? "flag" : "";
  if (run.logs[i]) {
    cells[0].replaceChildren(element("details", {}, element("summary", {}, nameOf(run, i)), element("pre", {}, run.logs[i])));
  }
  return element("tr", {}, ...cells);
}

function listAttempts(section, run) {
  const [choice, search, table, more, status] = ["select", "input", "table", ".more", "[role=status]"]
    .map((selector) => section.querySelector(selector));
  const columns = attemptColumns(run);
  let order = sortedBy(run.rule.map((_, i) => i), (i) => run.took[i], -1);
  let most = 25;

  function show() {
    const word = search.value.toLowerCase();
    const isChosen = { all: () => true, failed: (i) => hasFailed(run, i) }[choice.value] ?? ((i) => run.rule[i] === +choice.value);
    const holdsWord = (i) => !word || `${run.task[i]}\n${lanesOf(run, i).map(([host]) => run.hosts[host])}`.toLowerCase().includes(word);
    const found = order.filter((i) => isChosen(i) && holdsWord(i));
    table.tBodies[0].replaceChildren(...found.slice(0, most).map((i) => attemptRow(run, columns, i)));
    status.textContent = `${Math.min(most, found.length).toLocaleString("en")} of ${found.length.toLocaleString("en")}`;
    more.hidden = found.length <= most;
  }

  choice.append(new Option("All rules", "all"), new Option("Failed attempts", "failed"), ...run.rules.map((label, n) => new Option(label, n)));
  for (const [title, , isNumber] of columns) {
    const heading = element("th", { className: isNumber ? "n" : "" }, element("button", {}, title));
    if (title === "Took") heading.setAttribute("aria-sort", "descending");
    table.tHead.rows[0].append(heading);
  }
  onSort(table, (column, direction) => { order = sortedBy(order, columns[column][1], direction); show(); });
  choice.onchange = search.oninput = () => { most = 25; show(); };
  more.onclick = () => { most += 200; show(); };
  for (const link of document.querySelectorAll("a[data-rule]")) {
    link.onclick = () => { [choice.value, search.value] = [link.dataset.rule, ""]; choice.onchange(); };
  }
  show();
}

