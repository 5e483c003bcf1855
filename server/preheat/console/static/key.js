// The API key, and the dialog that asks for it. A change is announced by a "keychange" event on the window.

import { byId } from "./page.js";
import { recall, remember } from "./storage.js";

const dialog = byId("key-dialog");
const field = byId("key");
let key = recall("key", "");
let hasDeclined = false;
let asking;

export const currentKey = () => key;
export const authorization = (secret = key) => (secret ? { authorization: `Bearer ${secret}` } : {});

/** Resolves to whether a key was given. Someone who has cancelled is not asked again until they choose to be. */
export async function requireKey() {
  if (hasDeclined) return false;
  hasDeclined = !(await openDialog(key && "That key is wrong or revoked."));
  return !hasDeclined;
}

/** Calls that overlap share one dialog. */
function openDialog(complaint) {
  asking ??= new Promise((resolve) => {
    complain(complaint);
    byId("forget-key").hidden = !key;
    dialog.returnValue = "";
    dialog.onclose = () => {
      asking = undefined;
      field.value = "";
      resolve(dialog.returnValue === "accepted");
    };
    dialog.showModal();
  });
  return asking;
}

function complain(text) {
  byId("key-problem").textContent = text;
  byId("key-problem").hidden = !text;
}

function useKey(secret) {
  key = secret;
  hasDeclined = !secret;
  remember("key", secret);
  dialog.close(secret && "accepted");
  dispatchEvent(new Event("keychange"));
}

/** A key is tried first, so that a slip of the fingers does not replace a good one. */
async function tryKey(secret) {
  const response = await fetch("v1/key", { headers: authorization(secret) });
  if (!dialog.open) return;
  if (response.ok) {
    useKey(secret);
    return;
  }
  const { error } = await response.json();
  complain(response.status === 401 ? "That key is wrong or revoked." : error.message);
  field.select();
}

dialog.onsubmit = (event) => {
  event.preventDefault();
  tryKey(field.value.trim()).catch(() => complain("The server cannot be reached."));
};
byId("cancel-key").onclick = () => dialog.close();
byId("forget-key").onclick = () => useKey("");
byId("change-key").onclick = () => openDialog("");
