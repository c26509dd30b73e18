// The server sends each section that has changed, as HTML that it has escaped.
const events = new EventSource("events" + location.search);
events.onopen = () => document.body.classList.remove("detached");
events.onerror = () => document.body.classList.add("detached");
events.onmessage = ({ lastEventId, data }) => {
  const focused = document.activeElement.id;
  document.getElementById(lastEventId).innerHTML = data;
  document.getElementById(focused)?.focus({ preventScroll: true });
};
