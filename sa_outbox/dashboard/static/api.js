// Calls to the JSON API. A token stays in this tab and is no cookie, so no other site can use it.

const STORED = `sa-outbox:${location.pathname}`;

export const session = {
  grants: null,
  get token() {
    return sessionStorage.getItem(STORED);
  },
  set token(value) {
    if (value) sessionStorage.setItem(STORED, value);
    else sessionStorage.removeItem(STORED);
  },
};

async function request(path, options = {}) {
  const headers = { ...options.headers };
  if (session.token) headers.Authorization = `Bearer ${encodeURIComponent(session.token)}`;
  const response = await fetch(`api/${path}`, { ...options, headers });
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error ?? `HTTP ${response.status}`), { status: response.status });
}

export const get = (path, query = {}) => request(`${path}?${new URLSearchParams(query)}`);

export const post = (path, body) =>
  request(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

/** Only decides which buttons to show: the server checks every change. */
export const mayChange = (topic) =>
  session.grants.admin.some((pattern) => matches(pattern.split("."), topic.split(".")));

function matches([first, ...rest], segments) {
  if (first === undefined) return !segments.length;
  if (first === "**") return [...segments, null].some((_, i) => matches(rest, segments.slice(i)));
  return segments.length > 0 && (first === "*" || first === segments[0]) && matches(rest, segments.slice(1));
}
