import { $, reporting } from "./common.js";
import { loadModels } from "./models.js";
import { loadOperators } from "./operators.js";

const show = reporting(() => {
  const models = location.hash === "#models";
  [$("operators-view").hidden, $("models-view").hidden] = [models, !models];
  document.querySelectorAll("nav a").forEach((link, index) => (link.ariaCurrent = index === +models ? "page" : null));
  return models ? loadModels() : loadOperators();
});

$("key-form").onsubmit = (event) => {
  sessionStorage.setItem("key", $("key").value);
  show(event);
};
window.onhashchange = show;
show();
